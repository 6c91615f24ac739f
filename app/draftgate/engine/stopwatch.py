"""Times work on a worker's device, without making a step wait for it."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from draftgate.messages.orders import Lap


class _Instant:
    """What a `torch.Event` is to a GPU, for a CPU, whose work is done when its call returns."""

    def __init__(self) -> None:
        self._at = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Instant") -> float:
        return (end._at - self._at) * 1000


class Stopwatch:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._laps: deque[tuple[int, Any, Any]] = deque(maxlen=8)
        # A device that cannot time must fail here, where that is no fault of the engine.
        start, end = self._mark(), self._mark()
        end.synchronize()
        start.elapsed_time(end)

    @contextmanager
    def lap(self, tokens: int) -> Iterator[None]:
        start = self._mark()
        yield
        self._laps.append((tokens, start, self._mark()))

    def latest(self) -> Lap | None:
        """The last of the laps that have ended since the call before."""
        lap = None
        while self._laps and self._laps[0][-1].query():
            tokens, start, end = self._laps.popleft()
            lap = Lap(tokens, start.elapsed_time(end) / 1000)
        return lap

    def _mark(self) -> Any:
        if self._device.type == "cpu":
            return _Instant()
        import torch

        event = torch.Event(enable_timing=True)
        event.record()
        return event
