"""`auto` against fixed lengths on real vLLM: python -m benchmarks.auto [ngram|draft_model]

One engine serves all rounds of a call, so the controller is cold in the first alone. A round goes
through the cells in turn, and switches the length live. In a cell all streams stay busy, and every
arm takes the same prompts. `auto` runs twice: `arriving` straight from the cell before, and then
`staying`. These make up the shifting trace, as the controller sees nothing under a fixed length.
`draft_model` adds an engine with no drafter.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
from collections.abc import AsyncIterator, Iterable
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks.common import CHAT, CODE_EDIT, MODEL, Load, paired_ratio
from tests.harness import Gateway, serve

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENGINE = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**30}
MIX = [prompt for pair in zip(CODE_EDIT, CHAT, strict=True) for prompt in pair]
ARRIVING, STAYING, NO_DRAFTER = "arriving", "staying", "no drafter"
DISTURBED = 0.1
"""A run during which other processes used more cores than this is pointed out."""

# A cell is its prompts, the streams, and the requests in a run.
SETUPS = {
    "ngram": {
        "model": MODEL,
        "drafter": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 4},
        "lengths": (0, 1, 2, 4, 8),
        "cells": {
            "code-1": (CODE_EDIT, 1, 3),
            "chat-16": (CHAT, 16, 16),
            "code-16": (CODE_EDIT, 16, 16),
            "chat-1": (CHAT, 1, 1),
            "mix-16": (MIX, 16, 16),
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


async def run_rounds(
    name: str, cells: list[str], turns: range, bursts: bool
) -> AsyncIterator[dict]:
    setup = SETUPS[name]
    lengths = list(setup["lengths"])
    with contextlib.ExitStack() as stack:
        drafter = setup["drafter"] | {"candidate_lengths": lengths}
        gateway = stack.enter_context(served(setup["model"], drafter))
        # `auto` goes in the middle, and the order reverses every round, which cancels drift.
        order = [[length] for length in lengths]
        order.insert(len(order) // 2, [ARRIVING, STAYING])
        plain = name == "draft_model" and stack.enter_context(served(setup["model"], "none"))
        for turn, cell in itertools.product(turns, cells):
            pool, streams, requests = setup["cells"][cell]
            requests = max(requests, 2 * streams) if bursts else requests
            prompts = [pool[(turn * requests + index) % len(pool)] for index in range(requests)]
            way = -1 if turn % 2 else 1
            servers = [(gateway, [arm for group in order[::way] for arm in group])]
            servers += [(plain, [NO_DRAFTER])] if plain else []
            for server, its_arms in servers[::way]:
                async for run in run_cell(server, its_arms, prompts, streams, bursts):
                    yield {"setup": name, "bursts": bursts, "round": turn, "cell": cell, **run}


async def run_cell(
    gateway: Gateway, arms: list[int | str], prompts: list[str], streams: int, bursts: bool
) -> AsyncIterator[dict]:
    async def select(arm: int | str) -> None:
        if arm != NO_DRAFTER:
            change = {"num_speculative_tokens": arm if isinstance(arm, int) else "auto"}
            (await asyncio.to_thread(gateway.change, "bench", **change)).raise_for_status()

    async with Load(gateway.url, streams) as load:
        if streams > 1 and not bursts:
            await select(arms[0])
            await load.fill(prompts)
            await load.run(prompts, drain=False)  # A mixed batch needs one turnover to settle.
        for arm in arms:
            await select(arm)
            before = foreign_cpu_seconds()
            run = await load.run(prompts, drain=bursts)
            foreign = (foreign_cpu_seconds() - before) / run.seconds
            metrics = await asyncio.to_thread(gateway.metrics)
            gain = metrics.get("draftgate_proposal_gain_ratio")
            yield {"arm": str(arm), **asdict(run), "foreign": foreign, "gain": gain}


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

    def speeds(parts: Iterable[tuple[str, str]]) -> list[float]:
        """Each round's tokens/s over some runs, given by cell and arm."""
        picked = zip(*([found[*part, turn] for turn in rounds] for part in parts), strict=True)
        return [sum(r["tokens"] for r in p) / sum(r["seconds"] for r in p) for p in picked]

    def best_of(label: str, figures: dict[str, list[float]]) -> str:
        medians = {arm: statistics.median(figures[arm]) for arm in figures}
        print(f"{label}: " + ", ".join(f"{arm} = {speed:.1f}" for arm, speed in medians.items()))
        return max(fixed, key=medians.get)

    disturbed = sum(run["foreign"] > DISTURBED for run in runs)
    print(f"tokens/s over {len(rounds)} rounds; {disturbed} of {len(runs)} runs were disturbed")
    best = {}
    for cell in cells:
        figures = {arm: speeds([(cell, arm)]) for arm in arms}
        length = best[cell] = best_of(cell, figures)
        for arm in (STAYING, ARRIVING):
            print(f"  auto {arm} ÷ length {length}: {paired_ratio(figures[arm], figures[length])}")
        if NO_DRAFTER in arms:
            print(f"  auto ÷ no drafter: {paired_ratio(figures[STAYING], figures[NO_DRAFTER])}")
        gains = [found[cell, STAYING, turn]["gain"] for turn in rounds]
        if None not in gains:
            measured = [a / b for a, b in zip(figures[STAYING], figures["0"], strict=True)]
            print(
                f"  gain ratio {statistics.median(gains):.2f}, measured "
                f"{statistics.median(measured):.2f}: {paired_ratio(gains, measured)}"
            )
    figures = {arm: speeds((cell, arm) for cell in cells) for arm in fixed}
    figures["auto"] = speeds(itertools.product(cells, (ARRIVING, STAYING)))
    length = best_of("shifting", figures)
    for label, ours in ("auto", figures["auto"]), ("each cell at its best", speeds(best.items())):
        print(f"  {label} ÷ length {length}: {paired_ratio(ours, figures[length])}")
    print(f"  auto in the first round, from cold: {figures['auto'][0] / figures[length][0]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("setup", nargs="?", choices=SETUPS, default="ngram")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--cells", nargs="+", help="some of the set-up's cells; by default all")
    parser.add_argument("--bursts", action="store_true", help="start and end every run idle")
    parser.add_argument("--results", type=Path, help="a file that gathers rounds across calls")
    args = parser.parse_args()
    known = list(SETUPS[args.setup]["cells"])
    cells = args.cells or known
    if unknown := set(cells) - set(known):
        parser.error(f"no cell is named {', '.join(unknown)}. The cells: {', '.join(known)}")
    runs = []
    if args.results and args.results.exists():
        saved = map(json.loads, filter(str.strip, args.results.read_text().splitlines()))
        wanted = [(args.setup, args.bursts, cell) for cell in cells]
        runs = [run for run in saved if (run["setup"], run["bursts"], run["cell"]) in wanted]
    first = max((run["round"] + 1 for run in runs), default=0)

    async def gather() -> None:
        turns = range(first, first + args.rounds)
        async for run in run_rounds(args.setup, cells, turns, args.bursts):
            runs.append(run)
            if args.results:
                with args.results.open("a") as file:
                    print(json.dumps(run), file=file)

    if args.rounds:
        asyncio.run(gather())
    report(runs)


if __name__ == "__main__":
    main()
