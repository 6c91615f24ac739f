"""`auto` on real vLLM, in tokens per CPU-second: python -m benchmarks.auto [ngram|draft_model]

One engine serves a whole call, on one thread. In a cell all streams stay busy, every arm takes the
same prompts, and their order reverses each round. `auto` runs `arriving` straight from the cell
before, and then `staying`.

ngram        against fixed lengths, switched live. Each round goes through all the cells.
draft_model  against a second engine with no drafter. A cell has all its rounds in one visit, since
             the drafter takes seconds to be skipped and a trial to come back.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import (
    ANSWER,
    MODEL,
    ONE_THREAD,
    chats,
    cpu_clock,
    paired_ratio,
    streams_to,
    timed,
)
from benchmarks.prompts import CHAT, CODE_EDIT
from draftgate.measuring.load import Streams
from draftgate.measuring.requests import Request
from tests.harness import Gateway, serve

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENGINE = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**30}
MIX = [prompt for pair in zip(CODE_EDIT, CHAT, strict=True) for prompt in pair]
ARRIVING, STAYING, NO_DRAFTER = "arriving", "staying", "no drafter"
LENGTHS = (0, 1, 2, 4, 8)
ARRIVAL = 4
"""The runs' worth of requests that `draft_model` arrives with."""


class Cell(NamedTuple):
    pool: Sequence[str]
    streams: int
    requests: int
    """In a run."""

    def prompts(self, turn: int, bursts: bool) -> list[str]:
        count = max(self.requests, 2 * self.streams) if bursts else self.requests
        return [self.pool[(turn * count + index) % len(self.pool)] for index in range(count)]

    def staggered(self, prompts: list[str]) -> list[Request]:
        """One for each stream, with lengths that make the answers end evenly spread."""
        requests = enumerate(chats(prompts[: self.streams]), start=1)
        return [request.limited(ANSWER * place // self.streams) for place, request in requests]


CELLS = {
    "ngram": {
        "code-1": Cell(CODE_EDIT, 1, 3),
        "chat-16": Cell(CHAT, 16, 16),
        "code-16": Cell(CODE_EDIT, 16, 16),
        "chat-1": Cell(CHAT, 1, 1),
        "mix-16": Cell(MIX, 16, 16),
    },
    "draft_model": {
        "chat-1": Cell(CHAT, 1, 1),
        "chat-8": Cell(CHAT, 8, 8),
        "code-1": Cell(CODE_EDIT, 1, 1),
    },
}
ROUNDS = {"ngram": 2, "draft_model": 7}
"""As many as fit in a quarter of an hour."""


def served(model: str, drafter: dict | str) -> contextlib.AbstractContextManager[Gateway]:
    entry = {"model": model, "drafter": drafter, "engine": ENGINE, "env": ONE_THREAD}
    return serve({"models": {"bench": entry}})


async def against_fixed(cells: dict[str, Cell], turns: range, bursts: bool) -> AsyncIterator[dict]:
    window = {"prompt_lookup_min": 1, "prompt_lookup_max": 4}
    order = [[length] for length in LENGTHS]
    order.insert(len(order) // 2, [ARRIVING, STAYING])  # In the middle, which cancels drift.
    with served(MODEL, {"method": "ngram", "candidate_lengths": [*LENGTHS], **window}) as gateway:
        for turn, (name, cell) in itertools.product(turns, cells.items()):
            arms = [arm for group in order[:: -1 if turn % 2 else 1] for arm in group]
            prompts = cell.prompts(turn, bursts)
            async with streams_to(gateway.url, cell.streams) as load:
                if cell.streams > 1 and not bursts:
                    await select(gateway, arms[0])
                    # A mixed batch needs one turnover.
                    await load.feed([*cell.staggered(prompts), *chats(prompts)])
                for arm in arms:
                    await select(gateway, arm)
                    run = await measure(gateway, load, prompts, bursts)
                    yield {"round": turn, "cell": name, "arm": str(arm), **run}


async def against_none(cells: dict[str, Cell], turns: range, bursts: bool) -> AsyncIterator[dict]:
    async def visit(gateway: Gateway, cell: Cell, prompts: list[str]) -> dict:
        async with streams_to(gateway.url, cell.streams) as load:
            if cell.streams > 1 and not bursts:
                await load.feed(cell.staggered(prompts))
            return await measure(gateway, load, prompts, bursts)

    drafter = {"method": "draft_model", "model": MODEL}
    with served(LARGER_MODEL, drafter) as drafting, served(LARGER_MODEL, "none") as plain:
        for name, cell in cells.items():
            earlier = range(turns[0] - ARRIVAL, turns[0])
            prompts = [prompt for turn in earlier for prompt in cell.prompts(turn, bursts)]
            run = await visit(drafting, cell, prompts)
            yield {"round": turns[0], "cell": name, "arm": ARRIVING, **run}
            await select(drafting, STAYING)
            for turn in turns:
                arms = [(STAYING, drafting), (NO_DRAFTER, plain)]
                for arm, gateway in arms[:: -1 if turn % 2 else 1]:
                    run = await visit(gateway, cell, cell.prompts(turn, bursts))
                    yield {"round": turn, "cell": name, "arm": arm, **run}


async def select(gateway: Gateway, arm: int | str) -> None:
    """Also starts a new window for the gain ratio."""
    change = {"num_speculative_tokens": arm if isinstance(arm, int) else "auto"}
    (await asyncio.to_thread(gateway.change, "bench", **change)).raise_for_status()


async def measure(gateway: Gateway, load: Streams, prompts: list[str], bursts: bool) -> dict:
    run = await timed(load, chats(prompts), cpu_clock(gateway.process.pid), drain=bursts)
    metrics = await asyncio.to_thread(gateway.metrics)
    return {**asdict(run), "gain": metrics.get("draftgate_proposal_gain_ratio")}


def overall(runs: Iterable[dict]) -> float:
    tokens, seconds = map(sum, zip(*((run["tokens"], run["seconds"]) for run in runs), strict=True))
    return tokens / seconds


def report(runs: list[dict]) -> None:
    """Speeds are medians over the rounds. A ratio is the median of the rounds' own, and a range."""
    rivals = sorted({run["arm"] for run in runs} - {ARRIVING, STAYING})
    plain = NO_DRAFTER if NO_DRAFTER in rivals else "0"
    for cell in dict.fromkeys(run["cell"] for run in runs):
        found = {(run["arm"], run["round"]): run for run in runs if run["cell"] == cell}
        rounds = sorted({turn for _, turn in found})
        rounds = [r for r in rounds if all((arm, r) in found for arm in (*rivals, STAYING))]
        if not rounds:
            continue
        by_arm = {arm: [found[arm, turn] for turn in rounds] for arm in (*rivals, STAYING)}
        speeds = {arm: [overall([run]) for run in its] for arm, its in by_arm.items()}
        medians = {arm: statistics.median(its) for arm, its in speeds.items()}
        best = max(rivals, key=medians.get)
        whole = overall(by_arm[best])
        arriving = overall(run for (arm, _), run in found.items() if arm == ARRIVING)
        listed = ", ".join(f"{arm} = {speed:.1f}" for arm, speed in medians.items())
        print(f"{cell}, tokens per CPU-second in {len(rounds)} rounds: {listed}")
        print(f"  auto ÷ {best}: {paired_ratio(speeds[STAYING], speeds[best])}")
        # A median can hide what only some rounds pay for, such as a trial.
        print(f"  all rounds together: {overall(by_arm[STAYING]) / whole:.2f}")
        print(f"  arriving: {arriving / whole:.2f}")
        if None not in (gains := [run["gain"] for run in by_arm[STAYING]]):
            measured = [a / b for a, b in zip(speeds[STAYING], speeds[plain], strict=True)]
            print(f"  gain ratio ÷ measured gain: {paired_ratio(gains, measured)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("setup", nargs="?", choices=CELLS, default="ngram")
    parser.add_argument("--rounds", type=int, help=f"by default {ROUNDS}")
    parser.add_argument("--cells", nargs="+", help="some of the set-up's cells; by default all")
    parser.add_argument("--bursts", action="store_true", help="start and end every run idle")
    parser.add_argument("--results", type=Path, help="a file that gathers rounds across calls")
    args = parser.parse_args()
    known = CELLS[args.setup]
    if unknown := set(args.cells or ()) - set(known):
        parser.error(f"no cell is named {', '.join(unknown)}. The cells: {', '.join(known)}")
    cells = {name: known[name] for name in args.cells or known}
    kind = {"setup": args.setup, "bursts": args.bursts, "clock": "cpu"}
    runs = []
    if args.results and args.results.exists():
        saved = map(json.loads, filter(str.strip, args.results.read_text().splitlines()))
        runs = [run for run in saved if kind.items() <= run.items() and run["cell"] in cells]
    first = max((run["round"] + 1 for run in runs), default=0)
    turns = range(first, first + (ROUNDS[args.setup] if args.rounds is None else args.rounds))

    async def gather() -> None:
        compare = against_fixed if args.setup == "ngram" else against_none
        async for run in compare(cells, turns, args.bursts):
            runs.append(kind | run)
            if args.results:
                with args.results.open("a") as file:
                    print(json.dumps(runs[-1]), file=file)

    if turns:
        asyncio.run(gather())
    if not runs:
        parser.error("there is nothing to report: run a round, or name a --results file with some")
    report(runs)


if __name__ == "__main__":
    main()
