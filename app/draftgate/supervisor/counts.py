"""A model's counts across its engines: totals, the recent window, history and log lines."""

import logging
import operator
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from draftgate.messages.tenants import Usage
from draftgate.speculation.counters import Counters

# Tokens/s should follow the load closely, while a ratio wants more data.
_SPEED_WINDOW = 10.0
_RESOLUTION = 0.25

log = logging.getLogger(__name__)

_HISTORY_STEP = 5
_HISTORY_POINTS = 120


@dataclass(frozen=True)
class Labels:
    drafter: str
    method: str


class Ledger:
    def __init__(self, window: float) -> None:
        self.totals: dict[Labels, Counters] = {}
        self.current: Labels | None = None
        self.by_tenant: dict[str, Usage] = {}
        self._before_engine: dict[str, Usage] = {}
        self._window = window
        self._samples: deque[tuple[float, Counters]] = deque()

    def open(self, labels: Labels, now: float) -> None:
        """Count for this drafter from now on. The window never mixes two drafters."""
        if labels != self.current:
            self._samples.clear()
        self.current, self._before_engine = labels, dict(self.by_tenant)
        self._samples.append((now, self.totals.setdefault(labels, Counters())))

    def add(self, counts: Counters, now: float) -> None:
        assert self.current
        total = self.totals[self.current] = self.totals[self.current] + counts
        if len(self._samples) > 1 and now - self._samples[-2][0] < _RESOLUTION:
            self._samples.pop()
        self._samples.append((now, total))
        while self._samples[1][0] <= now - self._window:
            self._samples.popleft()

    def note_tenants(self, since_start: Mapping[str, Usage]) -> None:
        """Takes the present engine's counts."""
        for tenant, now in since_start.items():
            before = self._before_engine.get(tenant, Usage())
            self.by_tenant[tenant] = Usage(*map(operator.add, before, now))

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


@dataclass(frozen=True)
class Span:
    end: float
    seconds: float
    counts: Counters

    @property
    def tokens_per_second(self) -> float:
        return self.counts.output_tokens / self.seconds


class _Spans:
    """Cuts a running total into spans of at least `step` seconds."""

    def __init__(self, step: float, now: float) -> None:
        self._step, self._began, self._before = step, now, Counters()

    def cut(self, now: float, total: Counters) -> Span | None:
        if now - self._began < self._step:
            return None
        span = Span(now, now - self._began, total - self._before)
        self._began, self._before = now, total
        return span


class Reporter:
    def __init__(self, ledger: Ledger, log_interval: float, now: float) -> None:
        self.history: deque[Span] = deque(maxlen=_HISTORY_POINTS)
        self._ledger = ledger
        self._for_history, self._for_log = _Spans(_HISTORY_STEP, now), _Spans(log_interval, now)
        self._warned: list[str] = []

    def tick(self, name: str, now: float, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                log.warning("%s: %s", name, warning)
        self._warned = warnings
        total = self._ledger.overall
        if span := self._for_history.cut(now, total):
            self.history.append(span)
        if (span := self._for_log.cut(now, total)) and span.counts.output_tokens:
            log.info("%s: %s", name, _summary(span))


def _summary(span: Span) -> str:
    line, counts = f"{span.tokens_per_second:.1f} tokens/s", span.counts
    if counts.acceptance_rate is not None:
        line += (
            f", acceptance rate {counts.acceptance_rate:.0%}"
            f", mean accepted length {counts.mean_accepted_length:.2f}"
        )
    if counts.allowed_draft_tokens and counts.proposal_length is not None:
        line += f", proposal length {counts.proposal_length:.1f}"
    return line
