"""Holds the sweep's choice to what its config measures in an engine of its own.

The sweep's engine declares every candidate, and the written config only those that won, so the two
differ in graphs and in memory.
"""

from dataclasses import dataclass

from draftgate.config.schema import NONE
from draftgate.speculation.setting import Length
from draftgate.tuning.ranking import confirmed_speedup, label, recommend, times
from draftgate.tuning.results import Arm, Estimate, Recommendation, Results
from draftgate.tuning.statistics import SMALLEST_DIFFERENCE, verdict


@dataclass(frozen=True)
class Finalist:
    """A drafter's best setting in the sweep, and how its config has fared."""

    choice: Recommendation
    arm: Arm
    """The engine of its config."""
    speedup: Estimate | None
    """None until that is measured in full."""

    @property
    def length(self) -> Length:
        return self.arm.lengths[0]

    @property
    def outcome(self) -> str:
        if self.arm.error:
            return "failed"
        return verdict(self.speedup) if self.speedup else "pending"


def finalists(results: Results) -> list[Finalist]:
    """The sweep's choice and, for as long as one does not hold, its choice among the rest."""
    found: list[Finalist] = []
    while not found or found[-1].outcome not in ("faster", "pending"):
        choice = recommend(results, without=[each.arm.name for each in found])
        if choice.length is None:
            break
        arm = _arm_of(results, choice.drafter, choice.length, choice.candidate_lengths)
        speedup = None if results.missing(arm) else confirmed_speedup(results, arm)
        found.append(Finalist(choice, arm, speedup))
    return found


def tried(results: Results) -> list[Finalist]:
    return [each for each in finalists(results) if each.outcome != "pending"]


def pending(results: Results) -> Finalist | None:
    return next((each for each in finalists(results) if each.outcome == "pending"), None)


def foreseen() -> Arm:
    """Stands for the confirmation in the count of the work left, before the winner is known."""
    return Arm(name="", method="", digest="", lengths=[0])


def conclude(results: Results) -> Recommendation:
    """The first finalist whose config clearly beats no drafter too, or else `none`."""
    done = tried(results)
    held = next((each.arm for each in done if each.outcome == "faster"), None)
    fallen = [each for each in done if each.arm is not held]
    winner = recommend(results, without=[each.arm.name for each in fallen], confirmed=held)
    setbacks = [_setback(each) for each in fallen]
    if fallen and winner.drafter == NONE:
        winner.reason = " ".join(setbacks)
    else:
        winner.cautions = setbacks + winner.cautions
    return winner


def all_failed(results: Results) -> bool:
    """Whether no drafter ran to the end."""
    failed = {each.arm.name for each in finalists(results) if each.arm.error}
    return all(arm.error or arm.name in failed for arm in results.drafters)


def _arm_of(results: Results, name: str, length: Length, candidates: list[int]) -> Arm:
    """The stored confirmation of this very config, or a new one."""
    swept = results.arm(name)
    wanted = (name, swept.digest, [length], candidates)
    for arm in results.confirmations:
        if (arm.name, arm.digest, arm.lengths, arm.candidates) == wanted:
            return arm
    return Arm(
        name=name,
        method=swept.method,
        digest=swept.digest,
        lengths=[length],
        candidates=candidates,
        warmed_on=swept.warmed_on,
    )


def _setback(finalist: Finalist) -> str:
    swept, ratio = finalist.choice.speedup, finalist.speedup
    assert swept  # Only `none` has no speed-up.
    lead = f"{label(finalist.arm.name, finalist.length)} ran at {times(swept)} in the sweep, but"
    if ratio is None:
        return (
            f"{lead} its config failed in an engine of its own, so it is ruled out. The same "
            "command tries it again."
        )
    lead += f" its config runs at {times(ratio)} in an engine of its own"
    if finalist.outcome == "slower":
        return f"{lead}: slower than no drafter."
    worthwhile = (ratio.high or ratio.value) >= SMALLEST_DIFFERENCE
    return f"{lead}: a tie with no drafter.{' More --repeats may settle it.' * worthwhile}"
