"""Mixed requests, with disconnects, kills and swaps. Fails on any leak."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Iterator

import aiohttp

from benchmarks.soak.outcomes import (
    RIGHT,
    ROUTE,
    EngineCounters,
    judge,
    only,
    question,
)
from benchmarks.soak.server import BATCH, DRAFTER, Server
from tests import harness

ALLOWED_GROWTH_MB, ALLOWED_EXTRA_DESCRIPTORS = 10, 4
KINDS = {
    "whole": 40,
    "stream": 35,
    "long stream": 5,
    "leave": 10,
    "malformed": 5,
    "unknown model": 5,
}
UPSETS = ("", "kill core", "swap to none", "kill engine", f"swap to {DRAFTER}", "", "", "")
LEFT = "client left"
REFUSALS = {"malformed": "400 invalid_json", "unknown model": "404 model_not_found"}


def mixed(server: Server, minutes: float) -> str:
    """`minutes` leaves out the time that restarts take."""
    numbers, tally, footprints = itertools.count(), EngineCounters(), []
    for upset in UPSETS:
        tally += asyncio.run(_phase(server.gateway, numbers, 60 * minutes / len(UPSETS), upset))
        footprints.append(_footprint(server))
    (memory, descriptors), *_, (last_memory, last_descriptors) = footprints
    growth = (
        f"{memory:.1f} to {last_memory:.1f} MB, {descriptors} to {last_descriptors} descriptors"
    )
    assert last_memory - memory <= ALLOWED_GROWTH_MB, growth
    assert last_descriptors - descriptors <= ALLOWED_EXTRA_DESCRIPTORS, growth
    continued = server.gateway.metrics().get("draftgate_streams_continued_total")
    return f"{only(tally, *tally)}; {continued:.0f} streams continued; {growth}"


async def _request(client: aiohttp.ClientSession, number: int) -> str:
    [kind] = random.Random(-number).choices(list(KINDS), list(KINDS.values()))
    body = question(number, stream=kind in ("stream", "long stream", "leave"))
    body |= {"model": "x" if kind == "unknown model" else "m"}
    body |= {"max_tokens": 500} if kind in ("leave", "long stream") else {}
    data = json.dumps(body)[: -5 if kind == "malformed" else None]
    async with client.post(ROUTE, data=data) as response:
        if kind == "leave" and response.ok:
            response.close()
            return LEFT
        outcome = judge(body, response.status, response.headers, await response.text())
    assert outcome == REFUSALS.get(kind, RIGHT), outcome
    return outcome


async def _phase(
    gateway: harness.Gateway, numbers: Iterator[int], seconds: float, upset: str
) -> EngineCounters:
    tally, over = EngineCounters(), asyncio.Event()

    async def work(client: aiohttp.ClientSession) -> None:
        while not over.is_set():
            outcome = await _request(client, next(numbers))
            tally[outcome] += 1

    async with aiohttp.ClientSession(gateway.url) as client, asyncio.TaskGroup() as tasks:
        for _ in range(BATCH):
            tasks.create_task(work(client))
        await asyncio.sleep(seconds / 2)
        await asyncio.to_thread(_disturb, gateway, upset)
        await asyncio.sleep(seconds / 2)
        over.set()
    return tally


def _disturb(gateway: harness.Gateway, upset: str) -> None:
    if upset.startswith("swap to "):
        gateway.change("m", drafter=upset.removeprefix("swap to ")).raise_for_status()
    elif upset:
        (gateway.engine_core() if upset == "kill core" else gateway.engines()[0]).kill()
        harness.wait_for(lambda: gateway.model()["state"] != "ready")
        gateway.wait_ready()


def _footprint(server: Server) -> tuple[float, int]:
    """Megabytes, and descriptors besides the pool of idle connections to the engine."""
    harness.wait_for(lambda: server.gateway.model()["requests_in_flight"] == 0)
    time.sleep(1)
    process = server.process
    pooled = len(process.net_connections("unix"))
    assert pooled <= BATCH + 16, f"{pooled} connections to the engine"
    return process.memory_info().rss / 1e6, process.num_fds() - pooled
