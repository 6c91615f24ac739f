"""The load generator: keeps streams busy, sizes a measurement, and makes it."""

import asyncio
import time
from collections.abc import Iterable
from statistics import fmean
from typing import Self

from draftgate.errors import DraftgateError
from draftgate.measuring.client import Client, Timing
from draftgate.measuring.measurements import Measurement, Size, latency
from draftgate.measuring.requests import Request, take
from draftgate.speculation.setting import Length

# Fewer tokens than this would measure prefill, and hardly any drafting.
FEWEST_TOKENS = 24
_PILOT_TOKENS = 16
_FEWEST_WAVES_WORTH_RUNNING = 4


class Streams:
    """A closed loop: each stream sends its next request when its last one ends.

    Leaving the block abandons the requests that are still running.
    """

    def __init__(self, client: Client, count: int, *, live: bool = False) -> None:
        self._client, self._count, self._live = client, count, live
        self._sent: list[asyncio.Task[Timing]] = []
        self._running: set[asyncio.Task[Timing]] = set()
        self._tokens: dict[int, int] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._sent, return_exceptions=True)

    @property
    def tokens(self) -> int:
        """Received so far. Those of running requests count only if `live`."""
        return sum(self._tokens.values())

    async def feed(self, requests: Iterable[Request]) -> None:
        """Gives each request to a free stream. Ends when one is free again."""
        for request in requests:
            self._sent.append(asyncio.create_task(self._timed(len(self._sent), request)))
            self._running.add(self._sent[-1])
            await self._wait(self._count - 1)

    async def drain(self) -> list[Timing]:
        """Waits for every request, and gives their timings in the order of sending."""
        await self._wait(0)
        return [task.result() for task in self._sent]

    async def _wait(self, busy: int) -> None:
        while len(self._running) > busy:
            done, self._running = await asyncio.wait(self._running, return_when="FIRST_COMPLETED")
            for task in done:
                task.result()

    async def _timed(self, number: int, request: Request) -> Timing:
        def count(tokens: int) -> None:
            self._tokens[number] = tokens

        progress = {"progress": count} if self._live else {}
        try:
            timing = await self._client.time(request.body, **progress)
        except DraftgateError as error:
            raise type(error)(f"the prompt at {request.place}: {error}") from error
        count(timing.tokens)
        return timing


async def send(client: Client, requests: list[Request], concurrency: int) -> list[Timing]:
    """From an idle server to an idle server."""
    async with Streams(client, concurrency) as streams:
        await streams.feed(requests)
        return await streams.drain()


async def calibrate(
    client: Client, requests: list[Request], concurrency: int, seconds: float, fixed: int | None
) -> Size:
    """The work that takes this engine about `seconds`, judged from one short wave."""
    pilot = [r.limited(_PILOT_TOKENS, ignore_eos=True) for r in take(requests, 0, concurrency)]
    timings = await send(client, pilot, concurrency)
    prefill = max(timing.first_token for timing in timings)
    steps = max(max(timing.tokens for timing in timings) - 1, 1)
    step = max(max(timing.end for timing in timings) - prefill, 1e-6) / steps
    return size_for(requests, concurrency, seconds, fixed, prefill, step)


def size_for(
    requests: list[Request],
    concurrency: int,
    seconds: float,
    fixed: int | None,
    prefill: float,
    step: float,
) -> Size:
    """Answers keep their length where the time allows. Time left over buys more requests."""
    wanted = [min(request.body["max_tokens"], request.room) for request in requests]
    affordable = max(int((seconds - prefill) / step), FEWEST_TOKENS)
    max_tokens = min(fixed or affordable, max(wanted))
    wave = prefill + step * fmean(min(tokens, max_tokens) for tokens in wanted)
    # Going round a short file again and again would tell nothing new.
    most = max(-(-len(requests) // concurrency), _FEWEST_WAVES_WORTH_RUNNING)
    waves = max(min(int(seconds / wave), most), 1)
    return Size(
        concurrency=concurrency,
        requests=waves * concurrency,
        max_tokens=max_tokens,
        shortened=not fixed and max_tokens < max(wanted),
        expected_seconds=waves * wave,
    )


def batch(requests: list[Request], size: Size, repeat: int) -> list[Request]:
    """Each repeat moves on through the prompts, so that the spread covers them too."""
    taken = take(requests, repeat * size.requests, size.requests)
    return [request.limited(size.max_tokens) for request in taken]


async def measure(
    client: Client, requests: list[Request], size: Size, length: Length, repeat: int
) -> Measurement:
    before = (await client.metrics()).counters
    start = time.perf_counter()
    timings = await send(client, batch(requests, size, repeat), size.concurrency)
    seconds = time.perf_counter() - start
    tokens = sum(timing.tokens for timing in timings)
    per_token = [(t.end - t.first_token) / (t.tokens - 1) for t in timings if t.tokens > 1]
    return Measurement(
        length=length,
        concurrency=size.concurrency,
        repeat=repeat,
        requests=len(timings),
        output_tokens=tokens,
        seconds=seconds,
        # Tokens ÷ seconds would count the streams that idle while the slowest request ends.
        tokens_per_second=size.concurrency * tokens / sum(timing.end for timing in timings),
        time_to_first_token=latency([timing.first_token for timing in timings]),
        time_per_output_token=latency(per_token) if per_token else None,
        counters=(await client.metrics()).counters - before,
    )
