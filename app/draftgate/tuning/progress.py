"""Says what a run is doing, and how long it has left."""

import sys
import time
from statistics import fmean

from draftgate.tuning.results import Arm, Results


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


class Ticker:
    """Says how a long stage is going, less often the longer it goes."""

    def __init__(self) -> None:
        self._began = self._last = time.monotonic()

    def say(self, message: str) -> None:
        now = time.monotonic()
        if now - self._last >= min(max(10, (now - self._began) / 10), 120):
            self._last = now
            say(message)


def printable(text: str) -> str:
    """Prompts and outputs must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def seconds_left(results: Results, arms: list[Arm], preparation: float) -> float:
    """For `arms`, the first of them running. Each later one takes `preparation` to get ready."""
    left = preparation * (len(arms) - 1)
    for arm in arms:
        for size in results.workload.sizes:
            taken = [m.seconds for m in arm.measurements if m.concurrency == size.concurrency]
            count = sum(concurrency == size.concurrency for *_, concurrency in results.missing(arm))
            left += count * fmean(taken or [size.expected_seconds])
    return left
