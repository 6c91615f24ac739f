"""A model's counts, kept across engines, and the recent window that gauges are read from."""

from collections import deque
from dataclasses import dataclass

from draftgate.speculation.counters import Counters

# Tokens/s should follow the load closely, while a ratio wants more data.
_SPEED_WINDOW = 10.0
_RESOLUTION = 0.25


@dataclass(frozen=True)
class Labels:
    drafter: str
    method: str


class Ledger:
    def __init__(self, window: float) -> None:
        self.totals: dict[Labels, Counters] = {}
        self.current: Labels | None = None
        self._window = window
        self._samples: deque[tuple[float, Counters]] = deque()

    def open(self, labels: Labels, now: float) -> None:
        """Count for this drafter from now on. The window never mixes two drafters."""
        if labels != self.current:
            self._samples.clear()
        self.current = labels
        self._samples.append((now, self.totals.setdefault(labels, Counters())))

    def add(self, counts: Counters, now: float) -> None:
        assert self.current
        total = self.totals[self.current] = self.totals[self.current] + counts
        if len(self._samples) > 1 and now - self._samples[-2][0] < _RESOLUTION:
            self._samples.pop()
        self._samples.append((now, total))
        while self._samples[1][0] <= now - self._window:
            self._samples.popleft()

    @property
    def overall(self) -> Counters:
        return sum(self.totals.values(), Counters())

    def recent(self, now: float) -> Counters:
        samples = self._since(now - self._window)
        return samples[-1][1] - samples[0][1] if samples else Counters()

    def tokens_per_second(self, now: float) -> float:
        """Idle time before the first token of the window does not count."""
        samples = self._since(now - min(self._window, _SPEED_WINDOW))
        if not samples or samples[-1][1].output_tokens == samples[0][1].output_tokens:
            return 0.0
        before = samples[0][1].output_tokens
        began = max(time for time, counts in samples if counts.output_tokens == before)
        return (samples[-1][1].output_tokens - before) / max(now - began, 1e-3)

    def _since(self, start: float) -> list[tuple[float, Counters]]:
        """The samples after `start`, led by the last one before it."""
        samples = list(self._samples)
        older = sum(time <= start for time, _ in samples)
        return samples[max(0, older - 1) :]
