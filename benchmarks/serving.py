"""draftgate against stock `vllm serve`, and its drafter against none, in tokens per CPU-second."""

import argparse
import asyncio
import contextlib
import functools
import statistics
import tempfile
from pathlib import Path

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
from benchmarks.prompts import CHAT, CODE_EDIT
from benchmarks.stock import vllm_serve
from draftgate.config.files import Document
from draftgate.config.validate import validate
from draftgate.engine import cpu
from draftgate.measuring.requests import Request
from draftgate.measuring.served import GatewayProcess

NGRAM = {"method": "ngram", "num_speculative_tokens": 8}
NGRAM |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
# Several servers are up at once, and vLLM would otherwise take nine tenths of the memory.
MEMORY = {"kv_cache_memory_bytes": 2**30}
CELLS = {
    "code edit, 1": (CODE_EDIT, 1),
    "code edit, 16": (CODE_EDIT, 16),
    "chat, 1": (CHAT, 1),
    "chat, 16": (CHAT, 16),
}
OURS, SAME, NONE, DEFAULTS = "draftgate", "same settings", "no drafter", "default settings"


def start(arm: str, stack: contextlib.ExitStack, log: Path) -> str:
    if arm in (OURS, NONE):
        model = {"model": MODEL, "engine": MEMORY, "drafter": NGRAM if arm == OURS else "none"}
        model["env"] = ONE_THREAD
        return stack.enter_context(
            GatewayProcess(validate({"models": {"m": model}}, Document()), log)
        ).url
    env = dict(ONE_THREAD)
    options = MEMORY | {"speculative_config": NGRAM}
    if arm == SAME:
        options = cpu.apply_defaults(options, env, engines=1)
    return stack.enter_context(vllm_serve(MODEL, options, env, log))


async def burst(url: str, clock: Clock, requests: list[Request]) -> float:
    """The speed of requests that are sent together to an idle server."""
    async with streams_to(url, len(requests)) as streams:
        return (await timed(streams, requests, clock, drain=True)).speed


def speed(url: str, clock: Clock, prompts: list[str], streams: int, turn: int) -> float:
    """In a round every arm gets the same prompts."""
    chosen = [prompts[(turn + offset) % len(prompts)] for offset in range(streams)]
    return asyncio.run(burst(url, clock, chats(chosen)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="At 16 streams; thrice that at 1.")
    others = [SAME, NONE, DEFAULTS]
    parser.add_argument("--against", nargs="+", choices=others, default=[SAME, NONE])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        servers = {
            arm: with_clock(functools.partial(start, arm, stack, Path(logs, arm)))
            for arm in (OURS, *args.against)
        }
        for server in servers.values():
            asyncio.run(burst(*server, chats(CODE_EDIT[:2], max_tokens=24)))
        print(
            "| Workload, streams | tokens per CPU-second |", *(f"÷ {arm} |" for arm in args.against)
        )
        print("|---|---|" + "---|" * len(args.against))
        for cell, (prompts, streams) in CELLS.items():
            arms = {
                arm: functools.partial(speed, *server, prompts, streams)
                for arm, server in servers.items()
            }
            speeds = interleave(arms, args.rounds * (3 if streams == 1 else 1))
            ratios = (f"{paired_ratio(speeds[OURS], speeds[arm])} |" for arm in args.against)
            print(f"| {cell} | {statistics.median(speeds[OURS]):.1f} |", *ratios, flush=True)


if __name__ == "__main__":
    main()
