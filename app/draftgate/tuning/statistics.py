"""Speed-ups from paired measurements, and whether they stand out from noise."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from statistics import fmean, variance
from typing import Literal

from draftgate.measuring.measurements import Measurement
from draftgate.tuning.results import Estimate

# Engines run one after another, so the repeats cannot see drift between them.
SMALLEST_DIFFERENCE = 1.05

_OUTSIDE = 0.1
# Variances this far apart are not the same noise.
_UNLIKE = 100

Groups = Iterable[Sequence[float]]


@cache
def student_t(freedom: float, outside: float) -> float:
    """The bound that Student's t exceeds, on either side, with that chance."""
    # With t = sqrt(freedom) × tan(angle), the density is a power of the angle's cosine.
    steps = 20_000
    angles = [(step + 0.5) / steps * math.pi / 2 for step in range(steps)]
    mass = list(accumulate(math.cos(angle) ** (freedom - 1) for angle in angles))
    return math.sqrt(freedom) * math.tan(angles[bisect_left(mass, (1 - outside) * mass[-1])])


def paired_ratios(
    ours: Iterable[Measurement], theirs: Iterable[Measurement]
) -> dict[int, list[float]]:
    """By concurrency, the ratios of speed between measurements that ran the same prompts."""
    speeds = {(m.concurrency, m.repeat): m.tokens_per_second for m in theirs}
    ratios = defaultdict(list)
    for m in ours:
        if speed := speeds.get((m.concurrency, m.repeat)):
            ratios[m.concurrency].append(m.tokens_per_second / speed)
    return dict(ratios)


def estimate(groups: Groups, among: int = 1, kin: Sequence[Groups] = ()) -> Estimate:
    """The geometric mean, each group weighing the same. Noise is the spread within groups.

    The best `among` several estimates is partly luck, so their intervals must hold all at once.
    `kin` are other ratios against the same baseline, which help to judge the noise.
    """
    logs = _logs(groups)
    mean = fmean(fmean(group) for group in logs)
    if (own := _noise(logs)) is None:
        return Estimate(value=math.exp(mean))
    noises = [own, *filter(None, (_noise(_logs(each)) for each in kin))]
    alike = [(v, f) for v, f in noises if own[0] / _UNLIKE <= v <= own[0] * _UNLIKE]
    freedom = sum(f for _, f in alike)
    pooled = sum(v * f for v, f in alike) / freedom
    error = math.sqrt(pooled * sum(1 / len(group) for group in logs)) / len(logs)
    # Sharing the baseline's noise correlates them by a half (Satterthwaite's approximation).
    reach = student_t(max(1, freedom / (1 + (len(alike) - 1) / 4)), _OUTSIDE / among) * error
    return Estimate(value=math.exp(mean), low=math.exp(mean - reach), high=math.exp(mean + reach))


def _logs(groups: Groups) -> list[list[float]]:
    return [[math.log(ratio) for ratio in group] for group in groups]


def _noise(logs: list[list[float]]) -> tuple[float, int] | None:
    """The variance within groups and its degrees of freedom, if anything was repeated."""
    freedom = sum(len(group) - 1 for group in logs)
    spread = sum(variance(group) * (len(group) - 1) for group in logs if len(group) > 1)
    return (spread / freedom, freedom) if freedom else None


def speedup(
    ours: Iterable[Measurement],
    theirs: Sequence[Measurement],
    among: int = 1,
    kin: Iterable[Iterable[Measurement]] = (),
) -> Estimate | None:
    ratios = paired_ratios(ours, theirs)
    others = [other.values() for each in kin if (other := paired_ratios(each, theirs))]
    return estimate(ratios.values(), among, others) if ratios else None


def verdict(ratio: Estimate) -> Literal["faster", "tie", "slower"]:
    if ratio.low is not None and ratio.low > 1 and ratio.value >= SMALLEST_DIFFERENCE:
        return "faster"
    if ratio.high is not None and ratio.high < 1 and ratio.value <= 1 / SMALLEST_DIFFERENCE:
        return "slower"
    return "tie"
