"""What the benchmarks share: their model, their clock, and interleaving."""

import contextlib
import statistics
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from draftgate.measuring.client import connect
from draftgate.measuring.load import Streams
from draftgate.measuring.requests import Request, take
from tests import harness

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


def with_clock(start: Callable[[], str]) -> tuple[str, Clock]:
    """Starts a server. Gives its URL, and the clock of the processes that it is made of."""
    before = psutil.Process().children()
    url = start()
    return url, cpu_clock(*(new.pid for new in psutil.Process().children() if new not in before))


@dataclass(frozen=True)
class Run:
    tokens: int
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def chats(prompts: Sequence[str], max_tokens: int = ANSWER) -> list[Request]:
    """Greedy requests, none of which profits from a prefix that another has cached."""
    settings = {"temperature": 0, "max_tokens": max_tokens}
    bodies = ({"messages": [{"role": "user", "content": text}], **settings} for text in prompts)
    return [take([Request("a benchmark", body, max_tokens)], 0, 1)[0] for body in bodies]


@contextlib.asynccontextmanager
async def streams_to(url: str, count: int) -> AsyncIterator[Streams]:
    async with connect(url, "unused", "") as client, Streams(client, count, live=True) as streams:
        yield streams


async def timed(streams: Streams, requests: list[Request], clock: Clock, *, drain: bool) -> Run:
    """Ends when a stream is free again, or all of them with `drain`."""
    tokens, began = streams.tokens, clock()
    await streams.feed(requests)
    if drain:
        await streams.drain()
    return Run(streams.tokens - tokens, clock() - began)


def from_checkout(checkout: Path, command: Sequence[str], config: dict, **env: str):
    """Serves a config with the code of this checkout, or of another."""
    env["PYTHONPATH"] = str(checkout / "app")
    return harness.serve(config, env=env, command=("env", "-C", str(checkout), *command))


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
