"""Judges a new head against the one that serves, from pairs of turns under the same traffic.

Each pair gives one difference in accepted tokens a step, and a t-test on those decides. So it does
not matter how alike a request's steps are, or the requests of one moment. A coin orders each pair,
which keeps a rhythm in the traffic from favouring either head.
"""

from math import exp, sqrt
from random import Random
from statistics import fmean, stdev
from typing import Literal

Verdict = Literal["kept", "worse", "no_better"]

FEWEST_REQUESTS, FEWEST_DRAFTS = 8, 100
"""In a turn."""
FEWEST_PAIRS, MOST_PAIRS = 3, 400
LEAST_GAIN = 0.02
"""A smaller one is not worth a change, however sure."""
WANTED_GAIN = 0.06
"""A trial goes on until it has found a gain, or ruled out one of this size."""
# In standard deviations. They are high because the test is repeated after every pair.
_SURE_TO_KEEP, _SURE_TO_DROP = 2.9, 2.5
_FLOOR = 0.2
"""Gains are shares of the old head's accepted tokens a step, or of this many if it has fewer."""


def turn_is_over(drafts: int, finished: int, running: int) -> bool:
    """It lasts until the batch has turned over, or it would judge only answers' openings."""
    return drafts >= FEWEST_DRAFTS and finished >= max(FEWEST_REQUESTS, running)


class Trial:
    def __init__(self, dice: Random) -> None:
        self.is_new = True
        """Whose turn it is. The new head has the first, which shows whether it loads."""
        self._dice = dice
        self._pairs: list[tuple[float, float]] = []
        self._first: float | None = None

    @property
    def pairs(self) -> int:
        return len(self._pairs)

    @property
    def rates(self) -> tuple[float, float] | None:
        """The accepted tokens a step so far, of the old head and of the new."""
        if not self._pairs:
            return None
        return fmean(old for old, _ in self._pairs), fmean(new for _, new in self._pairs)

    def end_turn(self, accepted: int, drafts: int) -> Verdict | None:
        rate = accepted / drafts
        if self._first is None:
            self._first, self.is_new = rate, not self.is_new
            return None
        self._pairs.append((self._first, rate) if self.is_new else (rate, self._first))
        self._first, self.is_new = None, self._dice.random() < 0.5
        return self._verdict()

    def _verdict(self) -> Verdict | None:
        if (count := self.pairs) < FEWEST_PAIRS:
            return None
        scale = max(fmean(old for old, _ in self._pairs), _FLOOR)
        gains = [(new - old) / scale for old, new in self._pairs]
        gain, error = fmean(gains), stdev(gains) / sqrt(count)
        if gain > LEAST_GAIN and gain > _t(_SURE_TO_KEEP, count) * error:
            return "kept"
        highest = gain + _t(_SURE_TO_DROP, count) * error
        # Users pay for each turn of a far worse head, so that need not wait for the test.
        if highest < 0 or max(gains) < -0.5:
            return "worse"
        return "no_better" if highest < WANTED_GAIN or count >= MOST_PAIRS else None


def _t(z: float, count: int) -> float:
    """The value of Student's t that is as rare as `z`, by Peizer and Pratt's approximation."""
    freedom = count - 1
    scaled = z / (freedom - 2 / 3 + 0.1 / freedom)
    return sqrt(freedom * (exp(scaled**2 * (freedom - 5 / 6)) - 1))
