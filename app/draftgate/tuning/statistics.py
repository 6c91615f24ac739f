"""Speed-ups from paired measurements, and whether they stand out from noise."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median, variance
from typing import Literal

from draftgate.tuning.results import Estimate, Latency, Measurement

# Engines run one after another, so the repeats cannot see drift between them.
SMALLEST_DIFFERENCE = 1.05

# Student's t at 0.95, by degrees of freedom.
_T = {1: 6.314, 2: 2.920, 3: 2.353, 4: 2.132, 5: 2.015, 6: 1.943, 8: 1.860, 12: 1.782, 30: 1.697}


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


def estimate(groups: Iterable[Sequence[float]]) -> Estimate:
    """The geometric mean, each group weighing the same. Noise is the spread within groups."""
    logs = [[math.log(ratio) for ratio in group] for group in groups]
    mean = fmean(fmean(group) for group in logs)
    freedom = sum(len(group) - 1 for group in logs)
    if not freedom:
        return Estimate(value=math.exp(mean))
    pooled = sum(variance(group) * (len(group) - 1) for group in logs if len(group) > 1) / freedom
    error = math.sqrt(pooled * sum(1 / len(group) for group in logs)) / len(logs)
    reach = _T[max(known for known in _T if known <= freedom)] * error
    return Estimate(value=math.exp(mean), low=math.exp(mean - reach), high=math.exp(mean + reach))


def speedup(ours: Iterable[Measurement], theirs: Iterable[Measurement]) -> Estimate | None:
    ratios = paired_ratios(ours, theirs)
    return estimate(ratios.values()) if ratios else None


def verdict(ratio: Estimate) -> Literal["faster", "tie", "slower"]:
    if ratio.low is not None and ratio.low > 1 and ratio.value >= SMALLEST_DIFFERENCE:
        return "faster"
    if ratio.high is not None and ratio.high < 1 and ratio.value <= 1 / SMALLEST_DIFFERENCE:
        return "slower"
    return "tie"


def latency(seconds: Sequence[float]) -> Latency:
    return Latency(median=median(seconds), p95=sorted(seconds)[math.ceil(0.95 * len(seconds)) - 1])
