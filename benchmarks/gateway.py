"""What the gateway alone costs, measured before a stand-in engine."""

import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.common import interleave, paired_ratio
from benchmarks.prompts import CODE_EDIT
from draftgate.gateway.http.listener import raise_descriptor_limit
from tests.faults import support

ROUNDS = 5
KEY = "benchmark"
PROMPT = "\n".join(CODE_EDIT)
"""4 kB."""


def session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {KEY}"},
        raise_for_status=True,
    )


async def chunks_per_cpu_second(url: str, gateway: psutil.Process) -> float:
    """256 streams at 25 tokens/s each, paced so that every chunk travels alone."""

    async def stream(client: aiohttp.ClientSession) -> int:
        body = {"prompt": PROMPT, "stream": True, "max_tokens": 200, "delay": 0.04}
        body["noted"] = True  # As a real engine's streams are.
        async with client.post("/v1/completions", json=body) as response:
            return (await response.read()).count(b"\n\n")

    async with session(url) as client:
        before = sum(gateway.cpu_times()[:2])
        chunks = sum(await asyncio.gather(*(stream(client) for _ in range(256))))
        await asyncio.sleep(1)  # Capture writes after the answers have gone out.
        return chunks / (sum(gateway.cpu_times()[:2]) - before)


async def added_milliseconds(url: str, engine_socket: str) -> float:
    """The median request through the gateway less the median straight to the engine, in turns."""
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": CODE_EDIT[0]}]})
    direct = aiohttp.ClientSession("http://engine", connector=aiohttp.UnixConnector(engine_socket))
    times: tuple[list[float], list[float]] = ([], [])
    async with session(url) as relayed, direct:
        for _ in range(1000):
            for client, record in zip((relayed, direct), times, strict=True):
                began = time.perf_counter()
                async with client.post("/v1/chat/completions", data=body) as response:
                    await response.read()
                record.append(time.perf_counter() - began)
    return 1000 * (statistics.median(times[0]) - statistics.median(times[1]))


async def megabytes_with_open_streams(url: str, gateway: psutil.Process) -> float:
    body = {"stream": True, "max_tokens": 1000, "delay": 0.5}
    async with session(url) as client:
        opening = (client.post("/v1/completions", json=body) for _ in range(1000))
        streams = await asyncio.gather(*opening)
        await asyncio.sleep(2)
        resident = gateway.memory_info().rss
        for stream in streams:
            stream.close()
    return resident / 1e6


def capture_on_to_off() -> str:
    with (
        tempfile.TemporaryDirectory() as folder,
        support.serve(drafter="ngram", capture=folder) as on,
        support.serve(drafter="ngram") as off,
    ):

        def arm(server):
            gateway = psutil.Process(server.process.pid)
            return lambda _: uvloop.run(chunks_per_cpu_second(server.url, gateway))

        figures = interleave({"on": arm(on), "off": arm(off)}, 2 * ROUNDS)
        assert on.metrics().get("draftgate_captured_requests_total") == 2 * ROUNDS * 256
    return paired_ratio(figures["on"], figures["off"])


def main() -> None:
    raise_descriptor_limit()
    with support.serve(env={"DRAFTGATE_API_KEY": KEY}, drafter="ngram") as server:
        gateway = psutil.Process(server.process.pid)
        engine_socket = str(Path(server.engines()[0].cmdline()[-1]).with_name("engine.sock"))
        measures = {
            "Chunks per CPU-second, 256 streams": (chunks_per_cpu_second, gateway, ",.0f"),
            "Median latency added to a request, ms": (added_milliseconds, engine_socket, ".2f"),
            "Memory with 1,000 open streams, MB": (megabytes_with_open_streams, gateway, ".0f"),
        }
        print("| Measure | Median | Range |\n|---|---|---|")
        for title, (measure, subject, form) in measures.items():
            figures = [uvloop.run(measure(server.url, subject)) for _ in range(ROUNDS)]
            median, low, high = statistics.median(figures), min(figures), max(figures)
            print(f"| {title} | {median:{form}} | {low:{form}}–{high:{form}} |", flush=True)
    print(f"Chunks per CPU-second, capture on ÷ off: {capture_on_to_off()}")


if __name__ == "__main__":
    main()
