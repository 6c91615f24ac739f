"""What runs beside a scenario: a well-behaved client, a /live probe and a gauge of memory."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx

from benchmarks import memory
from benchmarks.soak.outcomes import EngineCounters, ask, question
from benchmarks.soak.server import Server
from tests.harness import key_of

LIVE = "200"
_PAUSE = 0.05


@dataclass
class Record:
    outcomes: EngineCounters = field(default_factory=EngineCounters)
    slowest: float = 0


@dataclass
class Seen:
    bystander: Record = field(default_factory=Record)
    live: Record = field(default_factory=Record)
    megabytes: float = 0


@contextlib.contextmanager
def watch(server: Server, seen: Seen) -> Iterator[None]:
    over = threading.Event()

    def repeat(request: Callable[[int], str], record: Record) -> None:
        for number in itertools.count():
            last, began = over.is_set(), time.monotonic()
            record.outcomes[request(number)] += 1
            record.slowest = max(record.slowest, time.monotonic() - began)
            if last:  # One that began after the scenario, to see what that left behind.
                return
            time.sleep(_PAUSE)

    def bystander(number: int) -> str:
        return ask(http, question(number, stream=number % 2 == 1), key_of("bystander"))

    def probe(_: int) -> str:
        try:
            # On a new connection each time, as an orchestrator does it.
            return str(probing.get("/live", headers={"Connection": "close"}).status_code)
        except httpx.TransportError as error:
            return type(error).__name__

    pid, url = server.process.pid, server.gateway.url
    memory.reset_peak(pid)
    with (
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
        httpx.Client(base_url=url, timeout=None, trust_env=False) as probing,
        ThreadPoolExecutor(2) as pool,
    ):
        jobs = [
            pool.submit(repeat, bystander, seen.bystander),
            pool.submit(repeat, probe, seen.live),
        ]
        try:
            time.sleep(0.3)
            yield
        finally:
            over.set()
            for job in jobs:
                job.result()
            with contextlib.suppress(OSError, ValueError):  # The gateway has died.
                seen.megabytes = memory.peak_megabytes(pid)
