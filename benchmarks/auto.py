"""`auto` against fixed lengths on real vLLM: python -m benchmarks.auto [ngram|draft_model]

Each round starts one engine, so the controller starts cold, and goes through the cells in turn.
In a cell the length is switched live, and every arm answers the same prompts. `auto` runs twice:
`arriving` straight from the cell before, which makes up the shifting trace, and then `staying`.
The controller sees nothing while a length is fixed. `draft_model` adds an engine with no drafter.
A run during which other processes used the CPU is repeated, up to twice.
"""

import argparse
import contextlib
import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.common import CHAT, CODE_EDIT, MODEL, drive, paired_ratio
from tests.harness import Gateway, serve

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENGINE = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**30}
MIX = [prompt for pair in zip(CODE_EDIT, CHAT, strict=True) for prompt in pair]
ARRIVING, STAYING, NO_DRAFTER = "arriving", "staying", "no drafter"
DISTURBED = 0.1
"""Cores that other processes may use during a run."""

# A cell is its prompts, the streams, and the requests in a run.
SETUPS = {
    "ngram": {
        "model": MODEL,
        "drafter": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 4},
        "lengths": (0, 1, 2, 4, 8),
        "cells": {
            "code-1": (CODE_EDIT, 1, 6),
            "chat-16": (CHAT, 16, 32),
            "code-16": (CODE_EDIT, 16, 32),
            "chat-1": (CHAT, 1, 2),
            "mix-16": (MIX, 16, 32),
        },
    },
    "draft_model": {
        "model": LARGER_MODEL,
        "drafter": {"method": "draft_model", "model": MODEL},
        "lengths": (0, 2, 4),
        "cells": {"code-1": (CODE_EDIT, 1, 1), "chat-1": (CHAT, 1, 1)},
    },
}


def served(model: str, drafter: dict | str) -> contextlib.AbstractContextManager[Gateway]:
    return serve({"models": {"bench": {"model": model, "drafter": drafter, "engine": ENGINE}}})


def run_round(name: str, cells: list[str], turn: int) -> Iterator[dict]:
    setup = SETUPS[name]
    lengths = list(setup["lengths"])
    with contextlib.ExitStack() as stack:
        drafter = setup["drafter"] | {"candidate_lengths": lengths}
        gateway = stack.enter_context(served(setup["model"], drafter))
        # `auto` goes in the middle, and the order reverses every round, which cancels drift.
        order = [[length] for length in lengths]
        order.insert(len(order) // 2, [ARRIVING, STAYING])
        if name == "draft_model":
            plain = stack.enter_context(served(setup["model"], "none"))
            order.append([NO_DRAFTER])
        arms = [arm for group in order[:: -1 if turn % 2 else 1] for arm in group]

        def measure(cell: str, arm: int | str) -> dict:
            pool, streams, requests = setup["cells"][cell]
            prompts = [pool[(turn * requests + index) % len(pool)] for index in range(requests)]
            length = arm if isinstance(arm, int) else "auto"
            gateway.change("bench", num_speculative_tokens=length).raise_for_status()
            before = foreign_cpu_seconds()
            run = drive((plain if arm == NO_DRAFTER else gateway).url, prompts, streams)
            return {
                "tokens": run.tokens,
                "seconds": run.seconds,
                "foreign": (foreign_cpu_seconds() - before) / run.seconds,
                "gain": gateway.metrics().get("draftgate_proposal_gain_ratio"),
            }

        for previous, cell in itertools.pairwise([None, *cells]):
            for arm in arms:
                tries = [measure(cell, arm)]
                while tries[-1]["foreign"] > DISTURBED and len(tries) < 3:
                    if arm == ARRIVING and previous:
                        measure(previous, arm)
                    tries.append(measure(cell, arm))
                run = min(tries, key=lambda run: run["foreign"]) | {"tries": len(tries)}
                yield {"setup": name, "round": turn, "cell": cell, "arm": str(arm), **run}


def foreign_cpu_seconds() -> float:
    """The CPU time so far of everything but this benchmark and its servers."""
    times, me = psutil.cpu_times(), psutil.Process()
    ours = sum(sum(process.cpu_times()[:4]) for process in (me, *me.children(recursive=True)))
    return times.user + times.nice + times.system + getattr(times, "steal", 0.0) - ours


def report(runs: list[dict]) -> None:
    """Speeds are medians over the rounds. A ratio is the median of the rounds' own, and a range."""
    arms = sorted({run["arm"] for run in runs})
    fixed = [arm for arm in arms if arm.isdigit()]
    cells = list(dict.fromkeys(run["cell"] for run in runs))
    rounds = sorted({run["round"] for run in runs})
    found = {(run["cell"], run["arm"], run["round"]): run for run in runs}
    rounds = [r for r in rounds if all((c, a, r) in found for c in cells for a in arms)]
    if not rounds:
        raise SystemExit("no round has every cell: run one, or name fewer with --cells")

    def speeds(arms_by_cell: dict[str, str]) -> list[float]:
        picked = ([found[cell, arm, turn] for cell, arm in arms_by_cell.items()] for turn in rounds)
        return [sum(r["tokens"] for r in p) / sum(r["seconds"] for r in p) for p in picked]

    disturbed = sum(run["foreign"] > DISTURBED for run in runs)
    print(f"tokens/s over {len(rounds)} rounds; {disturbed} of {len(runs)} runs stayed disturbed")
    best = {}
    for label, part in [*((cell, [cell]) for cell in cells), ("shifting", cells)]:
        figures = {arm: speeds(dict.fromkeys(part, arm)) for arm in arms}
        medians = {arm: statistics.median(figures[arm]) for arm in arms}
        best[label] = max(fixed, key=medians.get)
        print(f"{label}: " + ", ".join(f"{arm} = {speed:.1f}" for arm, speed in medians.items()))
        for arm in (ARRIVING,) if label == "shifting" else (STAYING, ARRIVING):
            ratio = paired_ratio(figures[arm], figures[best[label]])
            print(f"  auto {arm} ÷ length {best[label]}: {ratio}")
        if label == "shifting":
            each_best = speeds({cell: best[cell] for cell in cells})
            ratio = paired_ratio(each_best, figures[best[label]])
            print(f"  each cell at its best length ÷ length {best[label]}: {ratio}")
            continue
        if NO_DRAFTER in arms:
            print(f"  auto ÷ no drafter: {paired_ratio(figures[STAYING], figures[NO_DRAFTER])}")
        gains = [found[label, STAYING, turn]["gain"] for turn in rounds]
        if None not in gains:
            measured = [a / b for a, b in zip(figures[STAYING], figures["0"], strict=True)]
            print(
                f"  gain ratio {statistics.median(gains):.2f}, measured "
                f"{statistics.median(measured):.2f}: {paired_ratio(gains, measured)}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("setup", nargs="?", choices=SETUPS, default="ngram")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cells", nargs="+", help="some of the set-up's cells; by default all")
    parser.add_argument("--results", type=Path, help="a file that gathers rounds across calls")
    args = parser.parse_args()
    known = list(SETUPS[args.setup]["cells"])
    cells = args.cells or known
    if unknown := set(cells) - set(known):
        parser.error(f"no cell is named {', '.join(unknown)}. The cells: {', '.join(known)}")
    runs = []
    if args.results and args.results.exists():
        saved = map(json.loads, filter(str.strip, args.results.read_text().splitlines()))
        runs = [run for run in saved if run["setup"] == args.setup and run["cell"] in cells]
    first = max((run["round"] + 1 for run in runs), default=0)
    for turn in range(first, first + args.rounds):
        for run in run_round(args.setup, cells, turn):
            runs.append(run)
            if args.results:
                with args.results.open("a") as file:
                    print(json.dumps(run), file=file)
    report(runs)


if __name__ == "__main__":
    main()
