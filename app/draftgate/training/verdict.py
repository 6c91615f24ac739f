"""Why a head was not selected, and what to try."""

from draftgate.config.schema import NONE
from draftgate.training.workspace import Record
from draftgate.tuning import confirmation
from draftgate.tuning.ranking import disqualification, times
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
