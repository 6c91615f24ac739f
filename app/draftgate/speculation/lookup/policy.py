"""Chooses, by measured speed, which matches are copied from and how far."""

from collections.abc import Callable, Mapping, Sequence
from math import exp, inf, sqrt
from typing import NamedTuple

from draftgate.speculation.costs import Costs, Curve, Timeable
from draftgate.speculation.lookup.matches import KINDS, NO_MATCH, Kind, Row
from draftgate.speculation.lookup.rates import Rates

FIXED_SIZE = 3
"""The shortest match that is copied from at a fixed length, where nothing is timed."""
OPTIMISM = 0.5
"""A length is taken to be this many standard deviations quicker, so that it gets timed."""
LIKELY = 0.3
"""The requests that must be expected to have a kind of match for a step to try it."""
PLAIN_DOUBT = 0.08
PLAIN_EVERY = 100
"""While the time of a step with no draft is this uncertain, one step in so many has none."""


class Choice(NamedTuple):
    lengths: Mapping[Kind, int]
    """How far to copy after each kind of match. After the others the drafter drafts."""
    length: int
    """The longest draft of either."""


class Timing(NamedTuple):
    requests: int
    verified: float
    """Draft tokens for each request, padding included."""
    prefill: int
    seconds: float
    drafter_seconds: float


def at_fixed_length(length: int) -> Choice:
    return Choice({k: length for k in KINDS if length and k.size >= FIXED_SIZE}, length)


class Policy:
    """Call one of the `choose` methods for each step, and `observe` when a step ends.

    `matches` counts a step's requests by kind, and `head` is the drafter's own length in it.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = [length for length in sorted(lengths) if length]
        self._rates = Rates(self._lengths[-1])
        self._costs, self._timeable = Costs(lengths), Timeable()
        """Of the target alone, so that steps teach it whatever the drafter does."""
        self._drafter_seconds: dict[int, float] = {}
        self._steps, self._plain_at = 0, -PLAIN_EVERY
        self._verified = 0.0
        """The recent mean. Against that, a shorter length is as unknown as a longer one."""

    def choose_shared(self, matches: Mapping[Kind, float], head: int, longest: int) -> Choice:
        """One length for all requests, from `head` to `longest`."""
        requests = max(1, round(sum(matches.values())))
        if not head and self._plain_is_due(requests):
            return Choice({}, 0)
        seconds, tokens = self._timer(requests, head), self._rates.tokens
        drafted = {kind: tokens(kind, False)[head] for kind in (NO_MATCH, *KINDS)}

        def speed(length: int) -> float:
            copied = (
                count * max(drafted[kind], tokens(kind, True)[length] * (kind != NO_MATCH))
                for kind, count in matches.items()
            )
            return sum(copied) / seconds(length)

        length = max([head, *(k for k in self._lengths if head < k <= longest)], key=speed)
        if not length and any(
            matches.get(kind, 0) >= LIKELY and self._rates.is_untried(kind, True) for kind in KINDS
        ):
            length = min(self._lengths[0], longest)
        lengths = {
            kind: length
            for kind in KINDS
            if length and self._copies(kind, head, tokens(kind, True)[length] > drafted[kind])
        }
        return Choice(lengths, length)

    def choose_each(self, matches: Mapping[Kind, float], head: int, longest: int) -> Choice:
        """A length for each kind, for an engine whose requests need not share one."""
        requests, kinds = round(sum(matches.values())), sorted(matches.keys() - {NO_MATCH})
        if not kinds or (not head and self._plain_is_due(requests)):
            return Choice({}, head)
        seconds, tokens = self._timer(requests, head), self._rates.tokens
        chosen = dict.fromkeys(matches, (False, head))

        def speed(kind: Kind, option: tuple[bool, int]) -> float:
            gained = verified = 0.0
            for each, (copied, length) in (chosen | {kind: option}).items():
                gained += matches[each] * tokens(each, copied)[length]
                verified += matches[each] * length
            return gained / seconds(verified / requests)

        options = [(True, length) for length in self._lengths if length <= longest]
        for kind in sorted(kinds, key=lambda kind: -kind.size) if options else ():
            speeds = {option: speed(kind, option) for option in options}
            best = max(speeds, key=speeds.__getitem__)
            if self._copies(kind, head, speeds[best] > speed(kind, (False, head))):
                chosen[kind] = best
        lengths = {kind: length for kind, (copied, length) in chosen.items() if copied}
        return Choice(lengths, max([head, *lengths.values()]))

    def observe(self, rows: Mapping[Row, int]) -> None:
        self._steps += 1
        self._rates.observe(rows)

    def timed(self, timing: Timing, head: int) -> None:
        seconds = timing.seconds - timing.drafter_seconds
        if not timing.prefill:
            self._drafter_seconds[head] = timing.drafter_seconds
        if self._timeable.takes(timing.prefill, self._steps) and 0 < seconds < inf:
            self._verified += (timing.verified - self._verified) / 8
            self._curve(timing.requests).observe(
                timing.requests, timing.verified, timing.prefill, seconds
            )

    def seconds_at(self, timing: Timing, verified: float) -> float:
        """What a step would have taken with another number of draft tokens for each request."""
        curve, target = self._curve(timing.requests), timing.seconds - timing.drafter_seconds
        then, now = exp(curve.value(verified)), exp(curve.value(timing.verified))
        if timing.prefill and curve.samples:
            target = min(target, now)  # The rest is the prefill's.
        return timing.seconds + target * (then / now - 1)

    def _copies(self, kind: Kind, head: int, is_faster: bool) -> bool:
        """The source that seems slower is tried whenever too little is known of it."""
        if is_faster:
            is_known = not self._rates.is_untried(kind, True)
            could_win = head and head + 1 > self._rates.tokens(kind, True)[-1]
            return not (could_win and is_known and self._rates.is_untried(kind, False))
        return self._rates.is_untried(kind, True)

    def _plain_is_due(self, requests: int) -> bool:
        """The gain ratio rests on that time, and a large batch always has some match."""
        curve = self._curve(requests)
        doubt = curve.doubt(curve.at(0), curve.at(self._lengths[-1]))
        if is_due := self._steps >= self._plain_at + PLAIN_EVERY and doubt > PLAIN_DOUBT**2:
            self._plain_at = self._steps
        return is_due

    def _timer(self, requests: int, head: int) -> Callable[[float], float]:
        """A step's seconds, by the draft tokens that it verifies for each request."""
        curve = self._curve(requests)
        drafter = self._drafter_seconds.get(head, 0.0) if curve.samples else 0.0
        known = curve.at(self._verified)

        def seconds(verified: float) -> float:
            doubt = sqrt(curve.doubt(curve.at(verified), known))
            return drafter + exp(curve.value(verified) - OPTIMISM * doubt)

        return seconds

    def _curve(self, requests: int) -> Curve:
        return self._costs.curve(requests, self._steps)
