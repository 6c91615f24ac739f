"""What continuing a stream costs: its pause, and with --against, the notes on every stream."""

import argparse
import asyncio
import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks import api_process, auto, gateway
from benchmarks.common import MODEL, ONE_THREAD, from_checkout, interleave, paired_ratio
from benchmarks.prompts import CHAT
from tests import harness
from tests.faults import support

KILLED_AT, ROUNDS = 100, 3


async def arrivals(url: str, body: dict, times: list[float]) -> None:
    route = f"{url}/v1/completions"
    async with aiohttp.request("POST", route, json=body | {"stream": True}) as response:
        async for line in response.content:
            assert b'"error"' not in line, line
            times += [time.monotonic()] * line.startswith(b"data: {")


async def pause(
    server: harness.Gateway, other: harness.Gateway, streams: int
) -> tuple[float, float]:
    """The longest of a batch's pauses, and the time of a fresh prefill of as many tokens."""
    fields = {"temperature": 0, "ignore_eos": True, "cache_salt": str(time.time())}
    bodies = [{"prompt": text, "max_tokens": KILLED_AT + 10, **fields} for text in CHAT[:streams]]
    times: list[list[float]] = [[] for _ in bodies]
    reading = asyncio.gather(*map(functools.partial(arrivals, server.url), bodies, times))
    core = server.engine_core()
    while len(times[0]) < KILLED_AT:
        await asyncio.sleep(0.01)
    core.kill()
    await reading
    longest = max(b - a for each in times for a, b in itertools.pairwise(each))
    await asyncio.to_thread(server.wait_ready)
    began = time.monotonic()
    fresh = ({**b, "prompt": f"{n} {b['prompt']}" + " a" * KILLED_AT} for n, b in enumerate(bodies))
    await asyncio.gather(*(arrivals(other.url, body | {"max_tokens": 1}, []) for body in fresh))
    return longest, time.monotonic() - began


def pauses() -> None:
    model = {"model": MODEL, "engine": auto.ENGINE, "env": ONE_THREAD, "max_restarts": 99}
    config, env = {"models": {"m": model}}, {"DRAFTGATE_PEER_KEY": "benchmark"}
    with (
        harness.serve(config, env=env) as other,
        harness.serve(config, "--failover-url", other.url, env=env) as server,
    ):
        print(
            "| Streams | Longest pause, s | Prefill, s | Beyond the prefill, s |\n|---|---|---|---|"
        )
        for streams in (1, 8):
            found = [asyncio.run(pause(server, other, streams)) for _ in range(ROUNDS)]
            beyond = sorted(longest - prefill for longest, prefill in found)
            medians = (statistics.median(each) for each in (*zip(*found, strict=True), beyond))
            cells = " | ".join(f"{each:.2f}" for each in medians)
            print(f"| {streams} | {cells} ({beyond[0]:.2f}–{beyond[-1]:.2f}) |", flush=True)


def compare(before: Path, start: Callable, measure: Callable[[harness.Gateway], float]) -> str:
    with contextlib.ExitStack() as stack:
        servers = {at: stack.enter_context(start(at)) for at in (harness.ROOT, before)}
        arms = {str(at): lambda _, s=server: measure(s) for at, server in servers.items()}
        interleave(arms, 1)
        ours, theirs = interleave(arms, 8).values()
    return f"{statistics.median(ours):,.0f} | {paired_ratio(ours, theirs)}"


def costs(before: Path) -> None:
    def chunks(server: harness.Gateway) -> float:
        process = psutil.Process(server.process.pid)
        return uvloop.run(gateway.chunks_per_cpu_second(server.url, process))

    def tokens(server: harness.Gateway) -> float:
        process = psutil.Process(server.process.pid)
        began = api_process.api_seconds(process)
        count = asyncio.run(api_process.generated(server.url, "m", True, 128))
        return count / (api_process.api_seconds(process) - began)

    real = {"model": MODEL, "engine": api_process.ENGINE, "env": ONE_THREAD}
    for title, command, model, measure in (
        ("The gateway's chunks", support.COMMAND, support.model(), chunks),
        ("One API process's tokens", harness.COMMAND, real, tokens),
    ):
        start = functools.partial(from_checkout, command=command, config={"models": {"m": model}})
        print(f"| {title} | {compare(before, start, measure)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout whose streams have no notes")
    before = parser.parse_args().against
    costs(before.resolve()) if before else pauses()


if __name__ == "__main__":
    main()
