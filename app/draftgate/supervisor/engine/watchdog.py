"""Telling a stalled engine from a slow one."""

import asyncio
import time
from collections.abc import Callable

from draftgate.host.shortages import exhausted
from draftgate.messages.launch import EngineStats
from draftgate.polling import Polled

# One long step, such as a kernel compile, computes all the while. So does a hung GPU collective,
# which is why the extra time is bounded.
BUSY_PATIENCE = 5
_BUSY_SHARE_OF_A_CORE = 0.05


async def until_stalled(
    stats: Polled[EngineStats],
    stall_timeout: Callable[[], float],
    in_use: Callable[[], bool],
    cpu_seconds: Callable[[], float],
    on_answer: Callable[[], None],
) -> float:
    """Asks the engine for its counts until it has stalled. Gives the timeout that ran out."""
    while True:
        watchdog = Watchdog(timeout := stall_timeout(), cpu_seconds)
        interval = min(1, timeout / 4)
        while timeout == stall_timeout():
            await asyncio.sleep(interval)
            if answered := await stats.refresh(max(interval, 0.5)):
                on_answer()
            last = stats.value
            assert last
            # The engine's own count leaves out a finished answer that a client is slow to read.
            holds_requests = last.unfinished_requests > 0 if answered else in_use()
            if exhausted(stats.error):
                holds_requests = False  # It could not be asked, so this time does not count.
            holds_requests &= not (answered and last.sleeping)
            if watchdog.stalled(time.monotonic(), last.progress, holds_requests):
                return timeout


class Watchdog:
    def __init__(self, timeout: float, cpu_seconds: Callable[[], float]) -> None:
        self._timeout, self._cpu_seconds = timeout, cpu_seconds
        self._progress = -1
        self._quiet = self._last_look = 0.0
        self._cpu_sample: tuple[float, float] | None = None

    def stalled(self, now: float, progress: int, holds_requests: bool) -> bool:
        elapsed, self._last_look = now - self._last_look, now
        if progress != self._progress:
            self._progress, self._quiet, self._cpu_sample = progress, 0.0, None
            return False
        # Idle time does not count, nor does it forgive: clients may give up sooner than we do.
        if not holds_requests:
            return False
        quiet = self._quiet = self._quiet + elapsed
        if quiet >= BUSY_PATIENCE * self._timeout:
            return True
        if quiet < self._timeout / 2:
            return False
        try:
            return self._is_idle(now, quiet)
        except OSError:  # With no descriptor to look with, it may be busy.
            return False

    def _is_idle(self, now: float, quiet: float) -> bool:
        if self._cpu_sample is None:
            self._cpu_sample = now, self._cpu_seconds()
        then, used_then = self._cpu_sample
        if quiet < self._timeout or now - then < self._timeout / 2:
            return False
        used = self._cpu_seconds()
        self._cpu_sample = now, used
        return abs(used - used_then) < _BUSY_SHARE_OF_A_CORE * (now - then)
