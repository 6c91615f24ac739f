"""Renders `train`'s report: `tune`'s, with the learning curve."""

import math
from dataclasses import dataclass
from pathlib import Path

from draftgate.config.schema import NONE
from draftgate.messages.training import Learning, Validation
from draftgate.training.workspace import Record
from draftgate.tuning import confirmation
from draftgate.tuning.ranking import disqualification, times
from draftgate.tuning.report.charts import BOTTOM, LEFT, RIGHT, TOP
from draftgate.tuning.report.html import render_page
from draftgate.tuning.results import Results

_POOR_RATE, _FAIR_RATE = 0.15, 0.55
_STILL_RISING = 1.02


def summary(record: Record) -> str:
    learning = record.learning
    assert learning
    origin = f"continued from {record.start}" if record.start else "new"
    return (
        f"The {record.method} head is {origin}. It learned from {learning.samples:,} answers of "
        f"{learning.answer_tokens:,} tokens in all, and the best of its checkpoints, at step "
        f"{learning.best.step:,} of {learning.step:,}, was kept."
    )


def setbacks(record: Record, results: Results, head: str, drafter_path: str) -> list[str]:
    """Empty if the head is selected."""
    winner, arm, learning = results.recommendation, results.arm(head), record.learning
    assert winner and learning
    if winner.drafter == head:
        return []
    if fault := disqualification(results, arm):
        return [
            f"The head is not selected: it {fault}. {arm.error or ''}".strip(),
            f"See the logs. To measure it again, run `draftgate tune` with --spec-model "
            f"{drafter_path}, on traffic that it has not seen.",
        ]
    rows = [row for row in results.summary if row.drafter == head]
    best = max(rows, key=lambda row: row.speedup.value)
    rival = "no drafter" if winner.drafter == NONE else winner.drafter
    fell = any(each.arm.name == head for each in confirmation.tried(results))
    why = (
        f"The head is not selected: at best it runs at {times(best.speedup)} the speed of no "
        f"drafter, {'but its config' if fell else 'which'} does not clearly beat {rival}."
    )
    # The shortest length's first position is the one figure that both sides measure alike.
    served = next(iter(rows[0].position_acceptance_rates), None) or 0
    expected = learning.best.positions[0]
    if served < _POOR_RATE < _FAIR_RATE < expected:
        return [
            why,
            f"Its first guess was right {expected:.0%} of the time in training and {served:.0%} in "
            "vLLM. Unless your requests sample at a high temperature, the two read this target "
            "differently: try the other --method.",
        ]
    if served >= _FAIR_RATE:
        return [
            why,
            f"Its first guess is accepted {served:.0%} of the time, so it drafts well, but the "
            "gain here is small or within the noise. Run `draftgate tune` on the written config "
            "with more --repeats and the --concurrency that you serve at, on an idle machine and "
            "on traffic that the head has not seen.",
        ]
    halfway = max(p.accepted_length for p in learning.curve[: len(learning.curve) // 2 + 1])
    passes = learning.step / learning.steps_per_pass
    if passes < 3 and learning.best.accepted_length > _STILL_RISING * halfway:
        more = "It was still learning: raise --minutes"
    else:
        more = "It needs more examples: capture more traffic"
    return [
        why,
        f"Its first guess is accepted {served:.0%} of the time. {more}, and go on with --from "
        f"{drafter_path}. A published head for the base model is a better start still.",
    ]


@dataclass(frozen=True)
class LearningCurve:
    dots: list[tuple[float, float, Validation]]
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
        summary=summary(record),
        setbacks=setbacks,
    )
