"""Lookup over a trained head against stock `vllm serve`: python -m benchmarks.lookup HEAD

`python -m benchmarks.train --keep DIR --head-only` makes the head. In each cell, `vllm serve` runs
at the lengths that could be its best, and counts with the one that is. It gets the engine settings
that draftgate chooses, but for the arm that is called "split", which keeps vLLM's own block tables.
"""

import argparse
import asyncio
import contextlib
import difflib
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import auto, train
from benchmarks.common import (
    MODEL,
    ONE_THREAD,
    Clock,
    chats,
    interleave,
    paired_ratio,
    streams_to,
    timed,
    with_clock,
)
from benchmarks.edits import EDITS
from benchmarks.prompts import CHAT
from benchmarks.serving import NGRAM
from benchmarks.stock import vllm_serve
from draftgate.engine import cpu
from draftgate.measuring.client import connect
from draftgate.measuring.requests import Request, take

OURS, PREDICTED, NONE = "draftgate", "with a prediction", "no drafter"
EDITING = [Request("an edit", edit.body | {"temperature": 0}, 256) for edit in EDITS]
SUPPORT = chats(train.UNSEEN)
MIXED = [each for pair in zip(EDITING * 2, SUPPORT, strict=False) for each in pair]


class Server(NamedTuple):
    url: str
    clock: Clock


class Cell(NamedTuple):
    pool: list[Request]
    streams: int
    requests: int
    """In a round."""
    rounds: int
    rivals: dict[str, tuple[str, ...]]
    """For each row of the table, the arms whose best it compares with."""


CELLS = {
    "support": Cell(
        SUPPORT, 1, 3, 8, {"same head": ("head 3", "head 5", "head 7"), "as it comes": ("split 5",)}
    ),
    "mixed": Cell(
        MIXED, 8, 18, 4, {"the better of head and ngram": ("head 1", "head 3", "ngram 8")}
    ),
    "edit": Cell(
        EDITING, 1, 3, 3, {"same head": ("head 1", "head 3"), "ngram": ("ngram 8", "ngram 15")}
    ),
    "chat": Cell(chats(CHAT), 1, 1, 12, {NONE: (NONE,)}),
}


class Servers:
    def __init__(self, head: Path, stack: contextlib.ExitStack, logs: Path, lookup: bool) -> None:
        self._head, self._stack, self._logs = str(head.absolute()), stack, logs
        self._lookup = lookup
        self._running: dict[str, Server] = {}

    def __getitem__(self, arm: str) -> Server:
        if arm not in self._running:
            start = functools.partial(self._stack.enter_context, self._start(arm))
            self._running[arm] = server = Server(*with_clock(start))
            asyncio.run(run(server, [r.limited(16) for r in MIXED[:2]], 2))
        return self._running[arm]

    @contextlib.contextmanager
    def _start(self, arm: str) -> Iterator[str]:
        if arm == OURS:
            drafter = {"model": self._head} | ({} if self._lookup else {"lookup": False})
            with auto.served(MODEL, drafter) as gateway:
                yield gateway.url
            return
        options, env = dict(auto.ENGINE), dict(ONE_THREAD)
        if arm != NONE:
            kind, length = arm.split()
            drafter = {"method": "eagle3", "model": self._head} if kind != "ngram" else NGRAM
            options |= {"disable_hybrid_kv_cache_manager": True} if kind == "head" else {}
            options["speculative_config"] = drafter | {"num_speculative_tokens": int(length)}
        options = cpu.apply_defaults(options, env, engines=1)
        with vllm_serve(MODEL, options, env, self._logs / arm) as url:
            yield url


async def run(server: Server, requests: list[Request], streams: int) -> float:
    async with streams_to(server.url, streams) as load:
        return (await timed(load, take(requests, 0, len(requests)), server.clock, drain=True)).speed


async def answers(server: Server, requests: list[Request]) -> list[str]:
    async with connect(server.url, "unused", "") as client:
        return [(await client.generate(r.body, logprobs=False)).text for r in requests]


def turn_of(
    server: Server, pool: list[Request], count: int, streams: int
) -> Callable[[int], float]:
    return lambda turn: asyncio.run(run(server, take(pool, turn * count, count), streams))


def report(name: str, speeds: dict[str, list[float]], ours: str, rivals: dict) -> None:
    listed = (f"{arm} = {statistics.median(each):.1f}" for arm, each in speeds.items())
    print(f"{name}, tokens per CPU-second: {', '.join(listed)}")
    for title, arms in rivals.items():
        best = max(arms, key=lambda arm: statistics.harmonic_mean(speeds[arm]))
        total = statistics.harmonic_mean(speeds[ours]) / statistics.harmonic_mean(speeds[best])
        ratio = paired_ratio(speeds[ours], speeds[best])
        print(f"  ÷ {title} ({best}): {ratio}; all rounds together {total:.2f}", flush=True)


def compare(servers: Servers, name: str, cell: Cell) -> None:
    names = dict.fromkeys([OURS, *(arm for arms in cell.rivals.values() for arm in arms)])
    arms = {arm: turn_of(servers[arm], cell.pool, cell.requests, cell.streams) for arm in names}
    if name == "edit":
        describe_edits(asyncio.run(answers(servers[OURS], EDITING)))
    else:
        arms[OURS](-1)  # `auto` comes from the cell before.
    report(name, interleave(arms, cell.rounds), OURS, cell.rivals)


def describe_edits(given: list[str]) -> None:
    copied = 0
    for edit, answer in zip(EDITS, given, strict=True):
        matcher = difflib.SequenceMatcher(None, edit.body["messages"][0]["content"], answer, False)
        copied += sum(block.size for block in matcher.get_matching_blocks() if block.size >= 8)
    done = sum(edit.is_done(answer) for edit, answer in zip(EDITS, given, strict=True))
    share = copied / sum(map(len, given))
    print(f"{done} of {len(EDITS)} edits are exactly right. {share:.0%} of their text is copied.")


def compare_prediction(server: Server, rounds: int = 6) -> None:
    plain = chats(CHAT[:rounds])
    predicted = []
    for request, answer in zip(plain, asyncio.run(answers(server, plain)), strict=True):
        words = answer.split(" ")
        words[5::10] = ["something"] * len(words[5::10])
        prediction = {"type": "content", "content": " ".join(words)}
        predicted.append(request.limited(request.room, prediction=prediction))
    turn = functools.partial(turn_of, server, count=1, streams=1)
    speeds = interleave({OURS: turn(plain), PREDICTED: turn(predicted)}, rounds)
    report("every tenth word mispredicted", speeds, PREDICTED, {"no prediction": (OURS,)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", type=Path)
    parser.add_argument("--cells", nargs="+", choices=[*CELLS, "prediction"])
    parser.add_argument("--no-lookup", action="store_true", help="draftgate with the head alone")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        servers = Servers(args.head, stack, Path(logs), not args.no_lookup)
        for name in args.cells or [*CELLS, "prediction"]:
            if name in CELLS:
                compare(servers, name, CELLS[name])
            else:
                compare_prediction(servers[OURS])


if __name__ == "__main__":
    main()
