"""Renders `train`'s report: `tune`'s, with the learning curve."""

import math
from dataclasses import dataclass
from pathlib import Path

from draftgate.messages.training import Checkup, Learning
from draftgate.training import verdict
from draftgate.training.workspace import Record
from draftgate.tuning.charts import BOTTOM, LEFT, RIGHT, TOP
from draftgate.tuning.report import render_page
from draftgate.tuning.results import Results


@dataclass(frozen=True)
class LearningCurve:
    dots: list[tuple[float, float, Checkup]]
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, float]]


def learning_curve(learning: Learning) -> LearningCurve:
    last = max(learning.curve[-1].step, 1)
    top = max(math.ceil(learning.best.accepted_length), 2)
    rise = max((top - 1) // 6, 1) if top > 4 else 0.5

    def x(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT - 20) * step / last, 1)

    def y(length: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (length - 1) / (top - 1), 1)

    lengths = [1 + rise * index for index in range(int((top - 1) / rise) + 1)]
    return LearningCurve(
        dots=[(x(point.step), y(point.accepted_length), point) for point in learning.curve],
        x_ticks=[(x(step), step) for step in sorted({last * part // 4 for part in range(5)})],
        y_ticks=[(y(length), length) for length in lengths],
    )


def render_training(record: Record, results: Results, setbacks: list[str], serve: str) -> str:
    assert record.learning
    return render_page(
        Path(__file__).with_name("train.html"),
        results,
        serve,
        command="train",
        record=record,
        learning=record.learning,
        curve=learning_curve(record.learning),
        summary=verdict.summary(record),
        setbacks=setbacks,
    )
