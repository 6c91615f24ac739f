"""What the benchmarks share: a closed-loop load generator, and interleaving."""

import asyncio
import json
import statistics
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import aiohttp

from benchmarks.workloads import CHAT, CODE_EDIT

__all__ = ["CHAT", "CODE_EDIT", "MODEL", "Run", "drive", "interleave", "paired_ratio"]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Run:
    tokens: int
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def drive(url: str, prompts: Iterable[str], streams: int, max_tokens: int = 64) -> Run:
    """Stream greedy chat answers to all the prompts, `streams` at a time."""
    return asyncio.run(_drive(url, prompts, streams, max_tokens))


async def _drive(url: str, prompts: Iterable[str], streams: int, max_tokens: int) -> Run:
    waiting = iter(prompts)

    async def stream(session: aiohttp.ClientSession) -> int:
        return sum([await _ask(session, prompt, max_tokens) for prompt in waiting])

    timeout = aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(url, timeout=timeout, raise_for_status=True) as session:
        began = time.perf_counter()
        counts = await asyncio.gather(*(stream(session) for _ in range(streams)))
        return Run(sum(counts), time.perf_counter() - began)


async def _ask(session: aiohttp.ClientSession, prompt: str, max_tokens: int) -> int:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        # No run may profit from a prefix that an earlier one cached.
        "cache_salt": uuid.uuid4().hex,
    }
    async with session.post("/v1/chat/completions", json=body) as response:
        events = (await response.read()).split(b"\n\n")
    return int(json.loads(events[-3].removeprefix(b"data: "))["usage"]["completion_tokens"])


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
