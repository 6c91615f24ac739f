"""Says what a run is doing."""

import sys
import time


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
