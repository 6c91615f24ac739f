"""Mixed requests on a tiny real model, with disconnects, kills and swaps. Fails on any leak."""

import argparse
import asyncio
import collections
import json
import random
import time
from collections.abc import Iterator

import aiohttp
import psutil

from tests import harness, tiny

CLIENTS = 32
LONGEST_RUN_SECONDS = 1800
ALLOWED_GROWTH_MB, ALLOWED_EXTRA_DESCRIPTORS = 10, 4
KINDS = {"whole": 40, "stream": 40, "leave": 10, "malformed": 5, "unknown model": 5}


async def request(client: aiohttp.ClientSession, number: int) -> str:
    """What became of it. Raises unless that is a right answer or a well-formed error."""
    dice = random.Random(number)
    [kind] = dice.choices(list(KINDS), list(KINDS.values()))
    prompt, tokens = tiny.ALPHABET * 2 + dice.choice(tiny.ALPHABET), dice.randint(1, 16)
    body = {"prompt": prompt, "max_tokens": 500 if kind == "leave" else tokens, "temperature": 0}
    body |= {"stream": kind in ("stream", "leave"), "model": "x" if "unknown" in kind else "m"}
    data = json.dumps(body)[: -5 if kind == "malformed" else None]
    async with client.post("/v1/completions", data=data) as response:
        if not response.ok:
            error = (await response.json())["error"]
            assert error["message"], error
            assert response.status >= 500 or kind in ("malformed", "unknown model"), error
            return f"error {response.status} {error['code']}"
        if kind == "leave":
            response.close()
            return "client left"
        text = await response.text()
    if kind == "stream":
        *events, done, rest = (event.removeprefix("data: ") for event in text.split("\n\n"))
        assert (done, rest) == ("[DONE]", ""), text
    parts = [json.loads(event) for event in (events if kind == "stream" else [text])]
    if "error" in parts[-1]:
        assert parts[-1]["error"]["message"], text
        return "error event in a stream"
    assert "".join(part["choices"][0]["text"] for part in parts) == tiny.greedy_text(prompt, tokens)
    return "right answer"


async def phase(gateway: harness.Gateway, numbers: range, upset: str) -> collections.Counter[str]:
    outcomes: collections.Counter[str] = collections.Counter()

    async def work(client: aiohttp.ClientSession, waiting: Iterator[int]) -> None:
        for number in waiting:
            outcomes[await request(client, number)] += 1

    async def disturb() -> None:
        while outcomes.total() < len(numbers) // 2:
            await asyncio.sleep(0.02)
        if upset.startswith("swap to "):
            drafter = upset.removeprefix("swap to ")
            (await asyncio.to_thread(gateway.change, "m", drafter=drafter)).raise_for_status()
        elif upset:
            (gateway.engine_core() if upset == "kill core" else gateway.engines()[0]).kill()

    async with aiohttp.ClientSession(gateway.url) as client, asyncio.TaskGroup() as tasks:
        waiting = iter(numbers)
        for _ in range(CLIENTS):
            tasks.create_task(work(client, waiting))
        tasks.create_task(disturb())
    assert upset.startswith("kill") or not any("error 5" in o or "event" in o for o in outcomes)
    return outcomes


def footprint(gateway: harness.Gateway) -> tuple[float, int]:
    """Megabytes, and descriptors besides the pool of idle connections to the engine."""
    harness.wait_for(lambda: gateway.model()["requests_in_flight"] == 0)
    time.sleep(1)
    process = psutil.Process(gateway.process.pid)
    pooled = len(process.net_connections("unix"))
    assert pooled <= CLIENTS + 16, f"{pooled} connections to the engine"
    return process.memory_info().rss / 1e6, process.num_fds() - pooled


async def soak(gateway: harness.Gateway, requests: int) -> None:
    upsets = ("", "kill core", "swap to none", "kill engine", "swap to ngram", "", "", "")
    outcomes: collections.Counter[str] = collections.Counter()
    footprints = []
    began = time.monotonic()
    print("| Requests | Event | Memory, MB | Descriptors |\n|---|---|---|---|")
    for index, upset in enumerate(upsets):
        numbers = range(requests * index // len(upsets), requests * (index + 1) // len(upsets))
        outcomes += await phase(gateway, numbers, upset)
        memory, descriptors = footprint(gateway)
        footprints.append((memory, descriptors))
        print(f"| {numbers.stop} | {upset} | {memory:.1f} | {descriptors} |", flush=True)
    print(f"{time.monotonic() - began:.0f} s: {dict(outcomes.most_common())}")
    assert outcomes.total() == requests
    assert footprints[-1][0] - footprints[0][0] <= ALLOWED_GROWTH_MB
    assert footprints[-1][1] - footprints[0][1] <= ALLOWED_EXTRA_DESCRIPTORS
    assert "Traceback" not in gateway.log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    requests = parser.parse_args().requests
    engine = {**tiny.ENGINE, "max_num_seqs": CLIENTS}
    model = {"model": str(tiny.checkpoint("target")), "drafter": "ngram", "engine": engine}
    with harness.serve({"models": {"m": model}}) as gateway:
        asyncio.run(asyncio.wait_for(soak(gateway, requests), LONGEST_RUN_SECONDS))


if __name__ == "__main__":
    main()
