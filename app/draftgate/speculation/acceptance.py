"""How many tokens each proposal length would give on the present traffic."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

from draftgate.speculation.shifts import ChangeDetector
from draftgate.speculation.step import Step

MEMORY = 5000
"""Steps over which evidence fades while the traffic stays the same."""
PRIOR_WEIGHT = 2.0
"""Requests' worth of belief that a position is accepted as often as the one before it."""
TRANSFER_ERROR = 0.04
"""How far what one length saw may be from what another would give, as a share of the tokens."""
RECENT_STEPS = 48


class Forecast(NamedTuple):
    """One request's step at some length."""

    tokens: float
    spread: float
    """Variance of the tokens from one request and step to the next."""
    doubt: float
    """Variance of log(tokens) as an estimate."""
    drafted: float
    """Draft tokens verified. Below the length for a drafter that sometimes has no proposal."""
    drafting: float
    """The chance of a proposal."""
    first: float
    """The chance that a first token is proposed and accepted."""
    bias: float = 0.0
    """Further variance of log(tokens), where the evidence comes from other lengths."""


@dataclass
class _Totals:
    requests: float = 0.0
    tokens: float = 0.0
    drafted: float = 0.0


class _Chain:
    """The chance of reaching each position, given that the one before was reached."""

    def __init__(self, longest: int) -> None:
        self.tried = [0.0] * longest
        self.passed = [0.0] * longest

    def add(self, histogram: Mapping[int, int], offset: int, requests: int, length: int) -> None:
        """`histogram` counts requests by the positions they passed, plus `offset`."""
        tried, passed = requests, sum(histogram.values()) - histogram.get(offset, 0)
        for position in range(length):
            if not tried:
                return
            self.tried[position] += tried
            self.passed[position] += passed
            tried, passed = passed, passed - histogram.get(position + 1 + offset, 0)

    def fade(self, keep: float) -> None:
        self.tried = [count * keep for count in self.tried]
        self.passed = [count * keep for count in self.passed]

    def rate(self, position: int, prior: float, weight: float) -> float:
        return (self.passed[position] + prior * weight) / (self.tried[position] + weight)


class Acceptance:
    """Per-position rates pooled over all lengths, corrected by what each length gave itself.

    A cumulative-sum test watches for a change of traffic, and then keeps only the steps since.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = tuple(lengths)
        self._recent: deque[Step] = deque(maxlen=RECENT_STEPS)
        self._forget()
        self.forecasts = self._forecast()

    @property
    def rising(self) -> bool:
        """Whether the latest steps did better than forecast, though not yet beyond doubt."""
        return self._detector.rising

    def observe(self, step: Step) -> bool:
        """Returns whether the traffic has changed."""
        if not step.length:
            return False
        self._recent.append(step)
        if since := self._change(step):
            self._forget()
            for recent in list(self._recent)[-since:]:
                self._add(recent)
        else:
            self._add(step)
        return bool(since)

    def refresh(self, steps: int, requests: int) -> None:
        """Ages the evidence by some steps at a batch size, and renews `forecasts`."""
        keep = (1 - 1 / MEMORY) ** steps
        # What a large batch saw must not outweigh a small one for ever.
        keep = min(keep, MEMORY * requests / max(self._accepted.tried[0], 1.0))
        self._accepted.fade(keep)
        self._drafted.fade(keep)
        for own in self._own.values():
            own.requests *= keep
            own.tokens *= keep
            own.drafted *= keep
        self.forecasts = self._forecast()

    def _forget(self) -> None:
        self._accepted = _Chain(max(self._lengths))
        self._drafted = _Chain(max(self._lengths))
        self._own = {length: _Totals() for length in self._lengths}
        self._detector = ChangeDetector()

    def _add(self, step: Step) -> None:
        requests = step.requests
        self._accepted.add(step.emitted, 1, requests, step.length)
        self._drafted.add(step.drafted, 0, requests, step.length)
        own = self._own[step.length]
        own.requests += requests
        own.tokens += step.tokens
        own.drafted += step.draft_tokens

    def _change(self, step: Step) -> int:
        """The number of steps since the traffic changed, or 0 if it has not."""
        expected, requests = self.forecasts[step.length], step.requests
        doubt = (expected.doubt + expected.bias) * expected.tokens**2
        variance = (expected.spread + 0.02) / requests + doubt
        surprise = (step.tokens / requests - expected.tokens) / sqrt(variance)
        accepted = requests - step.emitted.get(1, 0)
        return self._detector.observe(surprise, requests, accepted, expected.first)

    def _forecast(self) -> dict[int, Forecast]:
        forecasts = {0: Forecast(1.0, 0.0, 0.0, 0.0, 0.0, 0.0)}
        drafting = self._drafted.rate(0, 1.0, 0.5)
        tokens = square = reach = offered = 1.0
        drafted = 0.0
        rate = 0.5 * drafting
        first = self._accepted.rate(0, rate, PRIOR_WEIGHT)
        # Sums for the variance of `tokens`, which is a sum of products of uncertain rates.
        reach_doubt = shared = doubt = 0.0
        for position in range(max(self._lengths)):
            rate = self._accepted.rate(position, rate, PRIOR_WEIGHT)
            seen = self._accepted.tried[position] + PRIOR_WEIGHT + 1
            rate_doubt = (rate * (1 - rate) + 0.25 / seen) / seen
            shared = rate * (shared + reach_doubt)
            reach_doubt = reach_doubt * rate**2 + reach**2 * rate_doubt
            doubt += reach_doubt + 2 * shared
            reach *= rate
            tokens += reach
            square += (2 * position + 3) * reach
            offered *= self._drafted.rate(position, 1.0, 0.5)
            drafted += offered
            if position == 0:
                # Later positions follow a proposal, so the steps without one don't count.
                rate = min(rate / drafting, 0.99)
            if position + 1 in self._own:
                spread = max(square - tokens**2, 0.0)
                pooled = Forecast(tokens, spread, doubt / tokens**2, drafted, drafting, first)
                forecasts[position + 1] = _corrected(pooled, self._own[position + 1])
        return forecasts


def _corrected(pooled: Forecast, own: _Totals) -> Forecast:
    """Moves a forecast towards what the length itself gave, as far as that evidence warrants."""
    error = (TRANSFER_ERROR * min(1.0, 2 * (pooled.tokens - 1))) ** 2 + 1e-6
    weight = (pooled.spread + 0.02) / pooled.tokens**2 / error
    share = weight / (weight + own.requests)
    return Forecast(
        tokens=share * (pooled.tokens + own.tokens / weight),
        spread=pooled.spread,
        doubt=pooled.doubt,
        drafted=share * (pooled.drafted + own.drafted / weight),
        drafting=pooled.drafting,
        first=pooled.first,
        bias=share * error,
    )
