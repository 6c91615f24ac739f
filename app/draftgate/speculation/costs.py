"""How long a step takes, by batch size and by the draft tokens verified per request."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import product, starmap
from math import exp, log, log2
from operator import mul, sub

# Standard deviations of log(seconds).
LEVEL_DRIFT = 0.01
"""Per step, of all lengths together: contexts grow, and the machine has other work."""
SHAPE_DRIFT = 0.0002
"""Per step, of one length against the others."""
FIRST_NOISE = 0.08
LEAST_NOISE = 0.02
PREFILL_NOISE = 0.2
LINEAR = 0.04
SMOOTH = 0.15
ROUGH = 0.1
"""Before any timing: of the price of a token, of the trend over lengths, and of one length."""
NEW_LEVEL = 0.3
LASTING = 100
"""A level that moves this far for this many timings, as with longer contexts, puts the curve's
shape in doubt. A host that is busy for a moment does not."""
OUTLIER = 4.0
"""Timings this many deviations off are ignored, unless they keep coming."""
OUTLIER_RUN = 3
PATIENCE = 3
"""Steps with prefill blur a timing, so they count only after this many in a row, as under load."""

Weights = list[tuple[int, float]]
"""A point of a curve: the indexes of lengths, with weights that add up to 1."""


class Curve:
    """A Kalman filter of log(step time) for a band of batch sizes.

    Its state is a term for each length, the price of a prefill token, a slope against log(batch
    size), and a common level. Between two lengths it interpolates, for drafters that propose for
    only some requests.
    """

    def __init__(self, lengths: Sequence[int], size: float, near: "Curve | None") -> None:
        self.samples = 0
        self._lengths, self._size = lengths, size
        self._width = len(lengths) + 3
        self.noise: float = near.noise if near else FIRST_NOISE**2
        self._timings = [0] * len(lengths)
        self._outliers = 0
        self._last_fit: int | None = None
        self._mean: list[float]
        self._cov: list[float]
        if near is None:
            self._mean = [log(1 + 0.08 * length) for length in lengths]
            self._mean += [-log(size + 32), 0.5, 0.0]
            self._cov = [0.0] * self._width**2
            self._cov[0] = 0.3**2  # Drafting at all may have a price.
            self._loosen(level=25.0, shape=1.0)
        else:
            apart = log(size / near._size)
            self._mean = [*near._mean[:-1], near._mean[-1] + near._mean[-2] * apart]
            self._cov = list(near._cov)
            self._loosen(0.1 + apart**2, shape=min(1.0, 0.15 * apart**2 + 0.03 * abs(apart)))
        self._cov[-self._width - 2] += 0.3**2
        self._cov[-2 * self._width - 3] += 1.0
        self._known_level, self._away = 0.0, 0

    def at(self, drafted: float) -> Weights:
        """The point for some draft tokens per request."""
        upper = bisect_right(self._lengths, drafted, 0, len(self._lengths) - 1)
        low, high = self._lengths[upper - 1], self._lengths[upper]
        share = (drafted - low) / (high - low) if drafted < high else 1.0
        return [(upper - 1, 1 - share), (upper, share)]

    def value(self, drafted: float) -> float:
        (low, a), (high, b) = self.at(drafted)
        return a * self._mean[low] + b * self._mean[high] + self._mean[-1]

    @property
    def plain(self) -> float:
        """The value at length 0."""
        return self._mean[0] + self._mean[-1]

    def doubt(self, one: Weights, other: Weights) -> float:
        """The variance of the difference between two points."""
        both = one + [(index, -weight) for index, weight in other]
        cov, width = self._cov, self._width
        return max(0.0, sum([a * b * cov[i * width + j] for i, a in both for j, b in both]))

    def age(self, steps: int) -> None:
        self._cov[-1] += min(steps * LEVEL_DRIFT**2, 1.0)
        own = min(steps * SHAPE_DRIFT**2, 0.04)
        for index in range(0, (self._width - 2) * (self._width + 1), self._width + 1):
            self._cov[index] += own

    def observe(self, requests: int, drafted: float, prefill: int, seconds: float) -> None:
        (low, a), (high, b) = self.at(drafted)
        nearest, c = low if a > b else high, log(requests / self._size)
        mean, cov, width = self._mean, self._cov, self._width
        expected = a * mean[low] + b * mean[high] + c * mean[-2]
        share = 0.0
        if prefill:
            # Prefill adds to the time, not to its logarithm: go by each part's share of the step.
            whole = exp(expected) + prefill * exp(mean[-3])
            expected, share = log(whole), 1 - exp(expected) / whole
            a, b, c = a * (1 - share), b * (1 - share), c * (1 - share)
        error = log(seconds) - expected - mean[-1]
        last = width - 1
        links = [
            a * cov[row + low] + b * cov[row + high] + c * cov[row + last - 1] + cov[row + last]
            for row in range(0, len(cov), width)
        ]
        if prefill:
            links = [link + share * cov[row * width + width - 3] for row, link in enumerate(links)]
        variance = a * links[low] + b * links[high] + share * links[-3] + c * links[-2] + links[-1]
        variance += self.noise + (PREFILL_NOISE * share) ** 2
        if error**2 > OUTLIER**2 * variance:
            self._outliers += 1
            # A stall or a compile only ever slows a step, so a quick first timing is believed.
            if self._outliers >= OUTLIER_RUN or (error < 0 and self._is_new(nearest)):
                self._outliers = 0
                self._give_way(nearest, error)
                self.observe(requests, drafted, prefill, seconds)
            return
        self._outliers, self._last_fit = 0, nearest
        self.samples += 1
        self._timings[nearest] += 1
        gains = [link / variance for link in links]
        self._mean = [value + gains[index] * error for index, value in enumerate(mean)]
        self._cov = list(map(sub, cov, starmap(mul, product(gains, links))))
        self._follow_level()
        pace = max(0.02, 1 / (self.samples + 8))
        self.noise = max(self.noise * (1 + pace * (error**2 / variance - 1)), LEAST_NOISE**2)

    def _follow_level(self) -> None:
        moved = self._mean[-1] - self._known_level
        self._away = self._away + 1 if abs(moved) > NEW_LEVEL else 0
        if self._away >= LASTING:
            self._loosen(level=0.0, shape=min(4.0, moved**2))
        if self._away >= LASTING or self.samples <= OUTLIER_RUN:
            self._known_level, self._away = self._mean[-1], 0

    def _is_new(self, index: int) -> bool:
        return self._timings[index] < OUTLIER_RUN

    def _give_way(self, index: int, error: float) -> None:
        """Lasting outliers: of this length if they began with it, or else of the whole machine."""
        if self.samples >= OUTLIER_RUN and self._is_new(index):
            self._cov[index * (self._width + 1)] += error**2
        elif self.samples < OUTLIER_RUN or index == self._last_fit:
            self._cov[-1] += error**2
        else:
            self._loosen(level=error**2, shape=(error / SMOOTH) ** 2 / 4)

    def _loosen(self, level: float, shape: float) -> None:
        """Adds doubt: near lengths cost much the same."""
        self._cov[-1] += level
        reach = [log(1 + length) for length in self._lengths]
        for (i, one), (j, other) in product(enumerate(reach), repeat=2):
            smooth = SMOOTH**2 * (one * other + min(one, other))
            smooth += LINEAR**2 * self._lengths[i] * self._lengths[j]
            self._cov[i * self._width + j] += shape * (smooth + ROUGH**2 * (i == j))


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
        curve = self._curves.get(band)
        if curve is None or not curve.samples:
            known = [other for other, curve in self._curves.items() if curve.samples]
            near = self._curves[min(known, key=lambda other: abs(other - band))] if known else None
            curve = self._curves[band] = Curve(self._lengths, 2 ** (band / 2), near)
        elif step > self._aged[band]:
            curve.age(step - self._aged[band])
        self._aged[band] = step
        return curve


class Timeable:
    """Says which steps' times are worth learning from."""

    def __init__(self) -> None:
        self._clean_at = 0

    def takes(self, prefill: int, step: int) -> bool:
        if not prefill:
            self._clean_at = step
        return not prefill or step - self._clean_at > PATIENCE


def band_of(requests: int) -> int:
    return round(2 * log2(requests))
