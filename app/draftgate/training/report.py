"""Renders `train`'s report: `tune`'s, with the learning curve."""

import math
from dataclasses import dataclass
from pathlib import Path

from draftgate.config.schema import NONE
from draftgate.messages.training import FEWEST_STEPS, Learning, Validation
from draftgate.training.workspace import Record
from draftgate.tuning import confirmation
from draftgate.tuning.ranking import disqualification, times
from draftgate.tuning.report.charts import BOTTOM, LEFT, RIGHT, TOP
from draftgate.tuning.report.html import render_page
from draftgate.tuning.results import Results

_FAIR_RATE, _DISAGREEMENT, _FEW_KNOWN = 0.55, 0.3, 0.7
_STILL_RISING, _BY_HEART = 1.02, 1.25


def summary(record: Record) -> str:
    learning = record.learning
    assert learning
    origin = "new"
    if record.start:
        before = learning.curve[0].accepted_length
        origin = f"continued from {record.start}, whose accepted length was {before:.2f}"
    return (
        f"The {record.method} head is {origin}. It learned from {learning.samples:,} answers of "
        f"{learning.answer_tokens:,} tokens in all, and the best of its checkpoints, at step "
        f"{learning.best.step:,} of {learning.step:,}, reached {learning.best.accepted_length:.2f}."
    )


def setbacks(
    record: Record, results: Results, head: str, drafter_path: str, given: str | None = None
) -> list[str]:
    """Empty if the head is selected."""
    winner, arm, learning = results.recommendation, results.arm(head), record.learning
    assert winner and learning
    if given and record.kept_given:
        return _given_kept(learning, _first_guesses(results, given), drafter_path)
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
    return [why, _advice(learning, _first_guesses(results, head), drafter_path)]


def _first_guesses(results: Results, drafter: str) -> float:
    """The shortest length's first position is the one figure that both sides measure alike."""
    rates = (row.position_acceptance_rates for row in results.summary if row.drafter == drafter)
    return next(iter(next(rates, [])), None) or 0


def _expected(learning: Learning, point: Validation) -> float:
    """The trainer counts a guess as right if it is the likeliest of the tokens that it knows."""
    return point.positions[0] * learning.known_share


def _given_kept(learning: Learning, served: float, drafter_path: str) -> list[str]:
    kept = (
        f"vLLM accepted fewer drafts of the trained head than of the one given, so {drafter_path} "
        "holds the one given. The figures for the trained head are of weights that were dropped."
    )
    if _expected(learning, learning.curve[0]) < served - _DISAGREEMENT:
        return [
            kept,
            f"The given head's first guess is right {served:.0%} of the time in vLLM, and "
            f"{learning.curve[0].positions[0]:.0%} in the trainer, which must lack a part of its "
            "design. Leave out --from to train a new head.",
        ]
    return [kept]


def _advice(learning: Learning, served: float, drafter_path: str) -> str:
    opening, last = f"Its first guess is accepted {served:.0%} of the time", learning.curve[-1]
    go_on = f"and go on with --from {drafter_path}."
    if served >= _FAIR_RATE:
        return (
            f"{opening}, so it drafts well, but the gain here is small or within the noise. Run "
            "`draftgate tune` on the written config with more --repeats and the --concurrency "
            "that you serve at, on an idle machine and on traffic that the head has not seen."
        )
    if served < _expected(learning, learning.best) - _DISAGREEMENT:
        return (
            f"{opening}, and was right {learning.best.positions[0]:.0%} of the time in training. "
            "Unless your requests sample at a high temperature, the two read this target "
            "differently: try the other --method."
        )
    if learning.known_share < _FEW_KNOWN:
        return (
            f"{opening}, and its vocabulary holds only {learning.known_share:.0%} of the tokens in "
            "your answers. Train a new head, with no --from and on as much traffic as you have."
        )
    if last.seen_length and last.seen_length - 1 > _BY_HEART * (last.accepted_length - 1) + 0.05:
        return (
            f"{opening}. Its accepted length is {last.seen_length:.2f} on answers that it learned "
            f"from and {last.accepted_length:.2f} on others, so it needs more examples: capture "
            f"more traffic, {go_on} A published head for the base model is a better start still."
        )
    halfway = max(p.accepted_length for p in learning.curve[: len(learning.curve) // 2 + 1])
    passes = learning.step / learning.steps_per_pass
    is_short = passes < 3 or learning.step < FEWEST_STEPS
    if is_short or learning.best.accepted_length > _STILL_RISING * halfway:
        return f"{opening}. Its training was too short: raise --minutes or --passes, {go_on}"
    return (
        f"{opening}. It had stopped learning, and does little better on answers that it learned "
        "from, so more of them are unlikely to help. Try the other --method, or --from a "
        "published head for the base model."
    )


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
