"""How long a step takes, by batch size and by the draft tokens verified per request."""

from bisect import bisect_right
from collections.abc import Sequence
from math import log, log2, sqrt

# Standard deviations of log(seconds).
LEVEL_DRIFT = 0.01
"""Per step, of all lengths together: contexts grow, and the machine has other work."""
SHAPE_DRIFT = 0.0006
"""Per step, of one length against the others."""
FIRST_NOISE = 0.08
LEAST_NOISE = 0.02
OUTLIER = 4.0
"""Timings this many deviations off are ignored, unless they keep coming."""
OUTLIER_RUN = 3

Weights = list[tuple[int, float]]
"""A weighted sum of a curve's values, as (index, weight)."""


class Curve:
    """A Kalman filter of log(step time) at each length, for a band of batch sizes.

    Between two lengths the time is interpolated, which serves drafters that propose for only some
    requests. The last value is the slope against log(batch size) within the band.
    """

    def __init__(self, lengths: Sequence[int], size: float, near: "Curve | None") -> None:
        self._lengths = lengths
        self._size = size
        self.samples = 0
        self._noise: float = near._noise if near else FIRST_NOISE**2
        self._outliers = 0
        self._last_fit: int | None = None
        self._reach = [log(1 + length) for length in lengths]
        count = len(lengths)
        self._cov: list[list[float]] = [[0.0] * (count + 1) for _ in range(count + 1)]
        self._cov[count][count] = 0.3**2
        self._mean: list[float] = [0.15 * reach for reach in self._reach] + [0.5]
        if near is None:
            self._loosen(level=25.0, shape=1.0)
            return
        apart = log(size / near._size)
        self._mean = [value + 0.5 * apart for value in near._mean[:-1]] + [0.5]
        for row, theirs in zip(self._cov[:-1], near._cov, strict=False):
            row[:count] = theirs[:count]
        self._loosen(level=0.1 + apart**2, shape=min(1.0, 0.15 * apart**2 + 0.03 * abs(apart)))

    def at(self, drafted: float) -> Weights:
        """The point of the curve for some draft tokens per request."""
        upper = min(bisect_right(self._lengths, drafted), len(self._lengths) - 1)
        low, high = self._lengths[upper - 1], self._lengths[upper]
        share = min(1.0, (drafted - low) / (high - low))
        return [(upper - 1, 1 - share), (upper, share)]

    def value(self, weights: Weights) -> float:
        return sum(self._mean[index] * weight for index, weight in weights)

    def doubt(self, one: Weights, other: Weights) -> float:
        """The variance of the difference between two points."""
        both = one + [(index, -weight) for index, weight in other]
        return max(0.0, sum(a * b * self._cov[i][j] for i, a in both for j, b in both))

    def age(self, steps: int) -> None:
        level, own = min(steps * LEVEL_DRIFT**2, 1.0), min(steps * SHAPE_DRIFT**2, 0.04)
        for index, row in enumerate(self._cov[:-1]):
            row[:-1] = [value + level for value in row[:-1]]
            row[index] += own

    def observe(self, requests: int, drafted: float, seconds: float) -> None:
        (low, a), (high, b) = self.at(drafted)
        c = log(requests / self._size)
        error = log(seconds) - (a * self._mean[low] + b * self._mean[high] + c * self._mean[-1])
        links = [a * row[low] + b * row[high] + c * row[-1] for row in self._cov]
        variance = a * links[low] + b * links[high] + c * links[-1] + self._noise
        nearest = low if a > b else high
        if abs(error) > OUTLIER * sqrt(variance):
            self._outliers += 1
            if self._outliers == OUTLIER_RUN:
                self._outliers = 0
                self._give_way(nearest, error)
                self.observe(requests, drafted, seconds)
            return
        self._outliers, self._last_fit = 0, nearest
        self.samples += 1
        gains = [link / variance for link in links]
        self._mean = [mean + gain * error for mean, gain in zip(self._mean, gains, strict=True)]
        self._cov = [
            [value - gain * link for value, link in zip(row, links, strict=True)]
            for row, gain in zip(self._cov, gains, strict=True)
        ]
        pace = max(0.02, 1 / (self.samples + 8))
        self._noise *= 1 + pace * (error**2 / variance - 1)
        self._noise = max(self._noise, LEAST_NOISE**2)

    def _give_way(self, index: int, error: float) -> None:
        """Lasting outliers: of this length if they began with it, or else of the whole machine."""
        if index == self._last_fit or self.samples < OUTLIER_RUN:
            self._loosen(level=error**2, shape=0.02)
        else:
            self._cov[index][index] += error**2

    def _loosen(self, level: float, shape: float) -> None:
        """Adds doubt: near lengths cost much the same, and drafting at all may have a price."""
        for i, one in enumerate(self._reach):
            for j, other in enumerate(self._reach):
                smooth = 0.15**2 * (one * other + min(one, other) + bool(i and j))
                self._cov[i][j] += level + shape * (smooth + 0.05**2 * (i == j))


class Costs:
    """A curve for every half octave of batch size. A new one starts from its nearest neighbour."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = sorted({0, *lengths})
        self._curves: dict[int, Curve] = {}
        self._aged: dict[int, int] = {}

    @property
    def measured(self) -> bool:
        return any(curve.samples for curve in self._curves.values())

    def curve(self, requests: int, step: int) -> Curve:
        """The curve for a batch size, with the doubt that has grown up to this step."""
        band = band_of(requests)
        if band not in self._curves or not self._curves[band].samples:
            known = [other for other, curve in self._curves.items() if curve.samples]
            near = self._curves[min(known, key=lambda other: abs(other - band))] if known else None
            self._curves[band] = Curve(self._lengths, 2 ** (band / 2), near)
        elif step > self._aged[band]:
            self._curves[band].age(step - self._aged[band])
        self._aged[band] = step
        return self._curves[band]


def band_of(requests: int) -> int:
    return round(2 * log2(requests))
