"""Telling a stalled engine from a slow one."""

from collections.abc import Callable

# One long step, such as a kernel compile, computes all the while. So does a hung GPU collective,
# which is why the extra time is bounded.
BUSY_PATIENCE = 5
_BUSY_SHARE_OF_A_CORE = 0.05


class Watchdog:
    def __init__(self, timeout: float, cpu_seconds: Callable[[], float]) -> None:
        self._timeout, self._cpu_seconds = timeout, cpu_seconds
        self._progress = -1
        self._quiet_since = 0.0
        self._cpu_sample: tuple[float, float] | None = None

    def stalled(self, now: float, progress: int, holds_requests: bool) -> bool:
        if progress != self._progress or not holds_requests:
            self._progress, self._quiet_since, self._cpu_sample = progress, now, None
        quiet = now - self._quiet_since
        if quiet >= BUSY_PATIENCE * self._timeout:
            return True
        if quiet < self._timeout / 2:
            return False
        if self._cpu_sample is None:
            self._cpu_sample = now, self._cpu_seconds()
        then, used_then = self._cpu_sample
        if now - then < self._timeout / 2:
            return False
        used = self._cpu_seconds()
        self._cpu_sample = now, used
        return abs(used - used_then) < _BUSY_SHARE_OF_A_CORE * (now - then)
