"""Speed-ups from paired measurements, and whether they stand out from noise."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from statistics import fmean, median, variance
from typing import Literal

from draftgate.tuning.results import Estimate, Latency, Measurement

# Engines run one after another, so the repeats cannot see drift between them.
SMALLEST_DIFFERENCE = 1.05

_OUTSIDE = 0.1


@cache
def student_t(freedom: int, outside: float) -> float:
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


def estimate(groups: Iterable[Sequence[float]], among: int = 1) -> Estimate:
    """The geometric mean, each group weighing the same. Noise is the spread within groups.

    The best `among` several estimates is partly luck, so their intervals must hold all at once.
    """
    logs = [[math.log(ratio) for ratio in group] for group in groups]
    mean = fmean(fmean(group) for group in logs)
    freedom = sum(len(group) - 1 for group in logs)
    if not freedom:
        return Estimate(value=math.exp(mean))
    pooled = sum(variance(group) * (len(group) - 1) for group in logs if len(group) > 1) / freedom
    error = math.sqrt(pooled * sum(1 / len(group) for group in logs)) / len(logs)
    reach = student_t(freedom, _OUTSIDE / among) * error
    return Estimate(value=math.exp(mean), low=math.exp(mean - reach), high=math.exp(mean + reach))


def speedup(
    ours: Iterable[Measurement], theirs: Iterable[Measurement], among: int = 1
) -> Estimate | None:
    ratios = paired_ratios(ours, theirs)
    return estimate(ratios.values(), among) if ratios else None


def verdict(ratio: Estimate) -> Literal["faster", "tie", "slower"]:
    if ratio.low is not None and ratio.low > 1 and ratio.value >= SMALLEST_DIFFERENCE:
        return "faster"
    if ratio.high is not None and ratio.high < 1 and ratio.value <= 1 / SMALLEST_DIFFERENCE:
        return "slower"
    return "tie"


def latency(seconds: Sequence[float]) -> Latency:
    return Latency(median=median(seconds), p95=sorted(seconds)[math.ceil(0.95 * len(seconds)) - 1])
