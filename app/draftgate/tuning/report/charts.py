"""The geometry of the report's speed-up charts."""

import math
from dataclasses import dataclass

from draftgate.speculation.setting import AUTO, Length
from draftgate.tuning.results import Results
from draftgate.tuning.statistics import estimate, paired_ratios

WIDTH, HEIGHT = 480, 260
LEFT, RIGHT, TOP, BOTTOM = 48, 470, 10, 220


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    repeats: list[float]
    """The y of each repeat."""
    length: Length
    value: float


@dataclass(frozen=True)
class Trace:
    index: int
    name: str
    points: list[Point]

    @property
    def line(self) -> str:
        """`auto` is no length, so the line stops before it."""
        return " ".join(f"{p.x},{p.y}" for p in self.points if p.length != AUTO)


@dataclass(frozen=True)
class Chart:
    concurrency: int
    x_ticks: list[tuple[float, Length]]
    y_ticks: list[tuple[float, float]]
    series: list[Trace]


def speedup_charts(results: Results) -> list[Chart]:
    """One for each concurrency, all on the same scales."""
    baseline = results.baseline.measurements
    ratios = {
        (arm.name, length): paired_ratios(arm.measured(length), baseline)
        for arm in results.drafters
        for length in arm.lengths
        if arm.measured(length)
    }
    values = [r for groups in ratios.values() for group in groups.values() for r in group]
    if not values:
        return []
    ticks = _ticks(min(*values, 1), max(*values, 1))
    lengths = sorted({length for _, length in ratios}, key=lambda k: math.inf if k == AUTO else k)
    slot = (RIGHT - LEFT) / len(lengths)

    def x(length: Length, shift: float = 0) -> float:
        return round(LEFT + slot * (lengths.index(length) + 0.5) + shift, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    def series(index: int, name: str, concurrency: int) -> Trace:
        # Side by side, so that one drafter's spread does not hide another's.
        count = len(results.drafters)
        shift = (index - (count - 1) / 2) * min(10, slot * 0.7 / count)
        points = []
        for length in lengths:
            if group := ratios.get((name, length), {}).get(concurrency):
                mean = estimate([group]).value
                points.append(Point(x(length, shift), y(mean), list(map(y, group)), length, mean))
        return Trace(index, name, points)

    return [
        Chart(
            concurrency,
            [(x(length), length) for length in lengths],
            [(y(tick), tick) for tick in ticks],
            [series(index, arm.name, concurrency) for index, arm in enumerate(results.drafters)],
        )
        for concurrency in results.workload.concurrency
    ]


def _ticks(low: float, high: float) -> list[float]:
    """Round values that span the range and include 1."""
    step = next((s for s in (0.05, 0.1, 0.2, 0.25, 0.5) if (high - low) / s <= 6), None)
    step = step or math.ceil((high - low) / 8)
    first, last = math.floor((low - 1) / step - 0.1), math.ceil((high - 1) / step + 0.1)
    return [max(round(1 + step * index, 2), 0) for index in range(first, last + 1)]
