"""What a flood costs a light tenant, and what tenants cost a server that has only one."""

import argparse
import asyncio
import collections
import contextlib
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.common import MODEL, ONE_THREAD, cpu_clock, from_checkout, interleave, paired_ratio
from benchmarks.prompts import CODE_EDIT
from draftgate.gateway.http.listener import raise_descriptor_limit
from tests import harness, tiny
from tests.faults import support

BATCH = 16
# Each is a number of clients, and the sequences in each of their requests.
FILLERS = {"requests": (BATCH, 1), "sequences": (1, BATCH)}
FLOODS = {"requests": (2100, 1), "sequences": (16, 256)}
ASKED, ROUNDS = 25, 6
ROUTE = "/v1/completions"


def session(url: str, tenant: str) -> aiohttp.ClientSession:
    connector, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    headers = harness.key_of(tenant)
    return aiohttp.ClientSession(url, connector=connector, headers=headers, timeout=patient)


async def keep_busy(client: aiohttp.ClientSession, sequences: int, dice: random.Random) -> None:
    while True:
        body = {"prompt": ["Once upon a time"] * sequences, "ignore_eos": True}
        async with client.post(ROUTE, json=body | {"max_tokens": dice.randint(8, 56)}) as answer:
            await answer.read()
            await asyncio.sleep(int(answer.headers.get("Retry-After", 0)))


async def first_token(url: str, neighbour: tuple, turn: int, seen: collections.Counter) -> float:
    """The light tenant's mean, in seconds."""
    (clients, sequences), dice, times = neighbour, random.Random(turn), []
    async with session(url, "heavy") as heavy, session(url, "light") as light:
        busy = [asyncio.create_task(keep_busy(heavy, sequences, dice)) for _ in range(clients)]
        await asyncio.sleep(3)
        for _ in range(ASKED):
            await asyncio.sleep(dice.uniform(0, 0.5))
            body, began = {"prompt": "Hello", "max_tokens": 1, "stream": True}, time.monotonic()
            async with light.post(ROUTE, json=body) as answer:
                await answer.content.readany()
                times.append(time.monotonic() - began)
                seen[answer.status] += 1
        for task in busy:
            task.cancel()
        await asyncio.gather(*busy, return_exceptions=True)
    return statistics.mean(times)


def beside_a_flood(folder: Path) -> None:
    engine = {"max_num_seqs": BATCH, "kv_cache_memory_bytes": 2**30}
    config = {"models": {"m": {"model": MODEL, "engine": engine, "env": ONE_THREAD}}}
    seen: collections.Counter = collections.Counter()
    with harness.serve(config, env=harness.key_file(folder, "heavy", "light")) as server:

        def arm(neighbour: tuple):
            def run(turn: int) -> float:
                harness.wait_for(lambda: not server.metrics().get("vllm:num_requests_running"), 120)
                return uvloop.run(first_token(server.url, neighbour, turn, seen))

            return run

        for kind, flood in FLOODS.items():
            figures = interleave({"flood": arm(flood), "filler": arm(FILLERS[kind])}, ROUNDS)
            medians = " | ".join(f"{statistics.median(own):.2f}" for own in figures.values())
            print(f"| Many {kind} | {medians} | {paired_ratio(*figures.values())} |", flush=True)
    print(f"The light tenant's statuses: {dict(seen)}", flush=True)


async def send_all(url: str, body: dict, count: int) -> None:
    async def send(client: aiohttp.ClientSession) -> None:
        while next(numbers) < count:
            async with client.post(ROUTE, json=body, raise_for_status=True) as answer:
                await answer.read()

    numbers = itertools.count()
    async with session(url, "only") as client:
        await asyncio.gather(*(send(client) for _ in range(BATCH)))


def compare(before: Path, module: tuple[str, ...], model: dict, body: dict, count: int) -> str:
    """Requests per CPU-second: of the gateway before a stand-in, or else of the whole server."""

    def arm(checkout: Path):
        command, config = (sys.executable, *module), {"models": {"m": model}}
        served = from_checkout(checkout, command, config, DRAFTGATE_API_KEY="only-secret")
        server = stack.enter_context(served)
        gateway, whole = psutil.Process(server.process.pid), cpu_clock(server.process.pid)
        clock = whole if "draftgate" in module else lambda: sum(gateway.cpu_times()[:2])

        def run(_: int) -> float:
            began = clock()
            uvloop.run(send_all(server.url, body, count))
            return count / (clock() - began)

        run(0)
        return run

    with contextlib.ExitStack() as stack:
        figures = interleave({"now": arm(harness.ROOT), "before": arm(before)}, 12)
    return f"{statistics.median(figures['now']):,.1f} | {paired_ratio(*figures.values())}"


def alone(before: Path) -> None:
    real, stream = harness.COMMAND[1:], {"max_tokens": 32, "temperature": 0, "stream": True}
    engine = {"kv_cache_memory_bytes": 2**30}
    small = {"model": MODEL, "drafter": "none", "engine": engine, "env": ONE_THREAD}
    smallest = small | {"model": str(tiny.checkpoint("target")), "engine": tiny.ENGINE}
    for title, *case in (
        ("SmolLM2", real, small, stream | {"prompt": "Once upon a time"}, BATCH),
        ("A tiny model", real, smallest, stream | {"prompt": "abc"}, 16 * BATCH),
        ("The gateway", support.COMMAND[1:], support.model(), {"prompt": CODE_EDIT[0]}, 5000),
    ):
        print(f"| {title} | {compare(before, *case)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--against", type=Path, help="Another checkout: compare one key with it.")
    before = parser.parse_args().against
    raise_descriptor_limit()
    with tempfile.TemporaryDirectory() as folder:
        alone(before.resolve()) if before else beside_a_flood(Path(folder))


if __name__ == "__main__":
    main()
