"""What is told about a model as it serves: log lines, and its recent history."""

import logging
from collections import deque
from dataclasses import dataclass

from draftgate.speculation.counters import Counters
from draftgate.supervisor.model import Supervisor

log = logging.getLogger(__name__)

_HISTORY_STEP = 5
_HISTORY_POINTS = 120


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
    def __init__(self, supervisor: Supervisor, log_interval: float, now: float) -> None:
        self.history: deque[Span] = deque(maxlen=_HISTORY_POINTS)
        self._supervisor = supervisor
        self._for_history, self._for_log = _Spans(_HISTORY_STEP, now), _Spans(log_interval, now)
        self._warned: list[str] = []

    def tick(self, now: float) -> None:
        supervisor = self._supervisor
        warnings = supervisor.warnings
        for warning in warnings:
            if warning not in self._warned:
                log.warning("%s: %s", supervisor.name, warning)
        self._warned = warnings
        total = supervisor.ledger.overall
        if span := self._for_history.cut(now, total):
            self.history.append(span)
        if (span := self._for_log.cut(now, total)) and span.counts.output_tokens:
            log.info("%s: %s", supervisor.name, _summary(span))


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
