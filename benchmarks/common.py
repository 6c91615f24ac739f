"""What the benchmarks share: a closed-loop load generator, and interleaving."""

import asyncio
import json
import statistics
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import aiohttp
import psutil

from benchmarks.workloads import CHAT, CODE_EDIT

__all__ = ["CHAT", "CODE_EDIT", "MODEL", "Load", "Run", "drive", "interleave", "paired_ratio"]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER = 64
"""Tokens in an answer."""
ONE_THREAD = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
"""Threads that wait for each other would count as work."""

Clock = Callable[[], float]


def cpu_clock(*pids: int) -> Clock:
    """The CPU-seconds of a server's processes. They stand still while the host has the cores."""
    roots = [psutil.Process(pid) for pid in pids]
    family = [member for root in roots for member in (root, *root.children(recursive=True))]
    return lambda: sum(sum(process.cpu_times()[:2]) for process in family)


@dataclass(frozen=True)
class Run:
    tokens: int
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Load:
    """Streams greedy chat answers, `streams` at a time, and counts tokens as they arrive."""

    def __init__(self, url: str, streams: int, clock: Clock = time.perf_counter) -> None:
        timeout = aiohttp.ClientTimeout(total=900)
        self._session = aiohttp.ClientSession(url, timeout=timeout, raise_for_status=True)
        self._streams, self._clock, self._tokens = streams, clock, 0
        self._asking: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._asking:
            task.cancel()
        await asyncio.gather(*self._asking, return_exceptions=True)
        await self._session.close()

    async def fill(self, prompts: Sequence[str]) -> None:
        """Starts every stream, with lengths that make the answers end evenly spread."""
        for index in range(self._streams):
            self._start(prompts[index % len(prompts)], ANSWER * (index + 1) // self._streams)
        await self._wait(self._streams - 1)

    async def run(self, prompts: Iterable[str], drain: bool, max_tokens: int = ANSWER) -> Run:
        """Gives each prompt to a free stream. Ends when one is free again, or all with `drain`."""
        tokens, began = self._tokens, self._clock()
        for prompt in prompts:
            self._start(prompt, max_tokens)
            await self._wait(self._streams - 1)
        if drain:
            await self._wait(0)
        return Run(self._tokens - tokens, self._clock() - began)

    def _start(self, prompt: str, max_tokens: int) -> None:
        self._asking.add(asyncio.create_task(self._ask(prompt, max_tokens)))

    async def _wait(self, busy: int) -> None:
        while len(self._asking) > busy:
            done, self._asking = await asyncio.wait(self._asking, return_when="FIRST_COMPLETED")
            for task in done:
                task.result()

    async def _ask(self, prompt: str, max_tokens: int) -> None:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            # No run may profit from a prefix that an earlier one cached.
            "cache_salt": uuid.uuid4().hex,
        }
        counted = 0
        async with self._session.post("/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    tokens = json.loads(line.removeprefix(b"data: "))["usage"]["completion_tokens"]
                    self._tokens += tokens - counted
                    counted = tokens


def drive(
    url: str,
    prompts: Iterable[str],
    streams: int,
    max_tokens: int = ANSWER,
    clock: Clock = time.perf_counter,
) -> Run:
    """Answers all the prompts, from an idle server to an idle server."""

    async def burst() -> Run:
        async with Load(url, streams, clock) as load:
            return await load.run(prompts, drain=True, max_tokens=max_tokens)

    return asyncio.run(burst())


def interleave(arms: Mapping[str, Callable[[int], float]], rounds: int) -> dict[str, list[float]]:
    """Each arm's figure in each round. The order reverses every round, which cancels drift."""
    figures: dict[str, list[float]] = {name: [] for name in arms}
    for turn in range(rounds):
        for name in reversed(list(arms)) if turn % 2 else arms:
            figures[name].append(arms[name](turn))
    return figures


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
