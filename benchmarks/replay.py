#!/usr/bin/env python3
"""Simulates `auto` on published GPU measurements: benchmarks/replay.py SWEEPS.csv

The file has a row for each target, method, benchmark and length, with the columns
target, method, benchmark, baseline_tok_s, n, tok_s, mean_accepted_length and per_position.
The last line of output is JSON: throughput, learning included, ÷ that of the best choice.
"""

import argparse
import codecs
import csv
import io
import json
import math
import random
import re
import statistics
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

# The controller needs only the standard library, so this runs with nothing installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "app"))

from draftgate.speculation.controller import Controller
from draftgate.speculation.step import Step

KEYS = ("target", "method", "benchmark")
COLUMNS = (*KEYS, "baseline_tok_s", "n", "tok_s", "mean_accepted_length", "per_position")
IDLE_DRAFTER_COST = 1.1
NOISE = 0.1


class BadSweeps(Exception):
    pass


@dataclass(frozen=True)
class Choice:
    seconds: float
    """A step's time, in units that are the same throughout a panel."""
    rates: tuple[float, ...] = ()
    """The share of proposals accepted at least up to each position."""

    @property
    def throughput(self) -> float:
        return (1 + sum(self.rates)) / self.seconds


Panel = dict[int, Choice]


def read_panels(path: Path) -> dict[tuple[str, ...], Panel]:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    first = next((line for line in text.splitlines() if line.strip()), "")
    reader = csv.reader(
        io.StringIO(text, newline=None),
        delimiter=max(",;\t", key=first.count),
        skipinitialspace=True,
    )
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    header = [name.lower() for name in next(rows, [])]
    if missing := [name for name in COLUMNS if name not in header]:
        raise BadSweeps(f"{path} has no column {', '.join(missing)}. It needs {', '.join(COLUMNS)}")
    panels: dict[tuple[str, ...], Panel] = {}
    for cells in rows:
        row = dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))
        try:
            _add_row(panels.setdefault(tuple(row[key].lower() for key in KEYS), {}), row)
        except ValueError as error:
            raise BadSweeps(f"{path}, line {reader.line_num}: {error}") from None
    if not panels:
        raise BadSweeps(f"{path} has a header but no measurements")
    return panels


def _add_row(panel: Panel, row: dict[str, str]) -> None:
    length = _positive(row, "n")
    if not length.is_integer():
        raise ValueError(f"n must be a whole number, not '{row['n']}'")
    if length in panel:
        raise ValueError(f"this panel already has a row for n = {length:g}. Keep one")
    rates = [_number(word) for word in row["per_position"].split()]
    if len(rates) != length or not all(0 <= rate <= 1 for rate in rates):
        raise ValueError(
            f"per_position must hold {length:g} rates from 0 to 1, with spaces between them, "
            f"not '{row['per_position']}'"
        )
    # A position is accepted only after those before it, whatever rounding has done to the rates.
    falling = tuple(min(rates[: position + 1]) for position in range(len(rates)))
    seconds = _positive(row, "mean_accepted_length") / _positive(row, "tok_s")
    panel[int(length)] = Choice(seconds, falling)
    panel.setdefault(0, Choice(IDLE_DRAFTER_COST / _positive(row, "baseline_tok_s")))


def _number(text: str) -> float:
    """Reads 1,234 and 0,95 as a spreadsheet means them. NaN for anything else."""
    grouped = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text)
    try:
        return float(text.replace(",", "" if grouped else "."))
    except ValueError:
        return math.nan


def _positive(row: dict[str, str], column: str) -> float:
    text = row[column]
    # An accepted length is never in the thousands, so its comma is a decimal one.
    number = _number(text.replace(",", ".") if column == "mean_accepted_length" else text)
    if not 0 < number < math.inf:
        raise ValueError(f"{column} must be a number above 0, not '{text}'")
    return number


def replay(panel: Panel, rng: random.Random, steps: int = 5000, requests: int = 16) -> float:
    """A cold controller's throughput ÷ the best choice's."""
    lengths = sorted(panel)
    verified = lengths[len(lengths) // 2]
    controller = Controller(lengths, start=verified)
    cumulative = {k: [1 - rate for rate in panel[k].rates] + [1.0] for k in lengths}
    tokens = seconds = 0.0
    for _ in range(steps):
        # As in vLLM, a step verifies the drafts that the choice before it asked for.
        chosen = controller.choose(requests)
        sizes = range(1, verified + 2)
        emitted = Counter(rng.choices(sizes, cum_weights=cumulative[verified], k=requests))
        took = panel[verified].seconds * max(0.1, rng.gauss(1, NOISE))
        drafted = {verified: requests} if verified else {}
        step = Step(verified, drafted, emitted, took, steady=chosen == verified)
        controller.observe(step)
        tokens += step.tokens / requests
        seconds += took
        verified = chosen
    return tokens / seconds / max(choice.throughput for choice in panel.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sweeps", type=Path, metavar="SWEEPS.csv")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        panels = read_panels(args.sweeps)
    except (BadSweeps, OSError, csv.Error) as error:
        print(f"replay: {error}", file=sys.stderr)
        return 2
    ratios = []
    for name, panel in panels.items():
        ratios.append(replay(panel, random.Random(f"{args.seed} {name}")))
        best = max(panel, key=lambda length: panel[length].throughput)
        print(f"{ratios[-1]:.3f}  best {best:>2}  {' '.join(name)}")
    mean, worst = round(statistics.fmean(ratios), 4), round(min(ratios), 4)
    print(json.dumps({"panels": len(ratios), "mean": mean, "worst": worst}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
