"""Chooses the winner from recorded measurements."""

import shlex
from collections.abc import Collection, Iterable
from statistics import geometric_mean

from draftgate.config.schema import NONE
from draftgate.measuring.measurements import Measurement
from draftgate.prompts.sample import BUILT_IN_WARNING
from draftgate.speculation.counters import Counters
from draftgate.speculation.setting import AUTO, Length
from draftgate.tuning.results import SUFFIX_CACHE, Arm, Estimate, Recommendation, Results, Summary
from draftgate.tuning.statistics import SMALLEST_DIFFERENCE, speedup, verdict

_SHORT_ANSWER = 128
_UNSTEADY = 1.4
_TIES_NAMED = 3


def label(drafter: str, length: Length | None) -> str:
    if drafter == NONE:
        return NONE
    return f"{drafter} with auto" if length == AUTO else f"{drafter} at length {length}"


def times(ratio: Estimate) -> str:
    interval = "" if ratio.low is None else f" ({ratio.low:.2f}–{ratio.high:.2f})"
    return f"{ratio.value:.2f}×{interval}"


def tied_with(winner: Recommendation) -> str:
    more = len(winner.ties) - _TIES_NAMED
    rest = f" and {more} more" if more > 0 else ""
    subject = "no drafter" if winner.drafter == NONE else "it"
    return f"Tied with {subject} in the sweep: {', '.join(winner.ties[:_TIES_NAMED])}{rest}."


def total(measurements: Iterable[Measurement]) -> Counters:
    return sum((m.counters for m in measurements), Counters())


def against_baseline(
    results: Results, arm: Arm, length: Length, concurrency: int | None = None
) -> Estimate | None:
    if concurrency:
        return speedup(arm.measured(length, concurrency), results.baseline.measurements)
    # The winner is picked from these figures.
    among = sum(len(each.lengths) for each in results.drafters)
    kin = (arm.measured(other) for other in arm.lengths if other != length)
    return speedup(arm.measured(length), results.baseline.measurements, among, kin)


def confirmed_speedup(results: Results, confirmation: Arm) -> Estimate | None:
    """It is not picked from many, so its interval is plain. The sweep helps to judge the noise."""
    swept = results.arm(confirmation.name)
    kin = (swept.measured(length) for length in swept.lengths)
    return speedup(confirmation.measurements, results.baseline.measurements, kin=kin)


def baseline_speed(results: Results, concurrency: int) -> float:
    return geometric_mean(m.tokens_per_second for m in results.baseline.measured(0, concurrency))


def cautions_of_method(results: Results) -> list[str]:
    """What limits the run as a whole."""
    workload = results.workload
    cautions = [BUILT_IN_WARNING] if workload.source is None else []
    shortest = min((s.max_tokens for s in workload.sizes if s.shortened), default=_SHORT_ANSWER)
    if shortest < _SHORT_ANSWER:
        cautions.append(
            f"Answers were cut to as few as {shortest} tokens to fit the time, so prefill weighs "
            "more than in use. Raise --seconds, or set --max-tokens."
        )
    for concurrency in workload.concurrency:
        speeds = [m.tokens_per_second for m in results.baseline.measured(0, concurrency)]
        if speeds and max(speeds) > _UNSTEADY * min(speeds):
            cautions.append(
                f"At concurrency {concurrency} the baseline's own speed ran from {min(speeds):.1f} "
                f"to {max(speeds):.1f} tokens/s. Unless the prompts differ much in length, the "
                "machine was busy: measure again when it is idle."
            )
    return cautions + results.notes


def disqualification(results: Results, arm: Arm) -> str | None:
    """Why a drafter cannot be recommended, if it cannot."""
    if arm.verification and not arm.verification.passed:
        return "failed the output check"
    if arm.error:
        return "failed while it was measured" if arm.verification else "failed to start"
    if not arm.verification or results.missing(arm):
        return "was not measured in full"
    return None


def summarise(results: Results) -> list[Summary]:
    rows = []
    for arm in results.drafters:
        for length in arm.lengths:
            if ratio := against_baseline(results, arm, length):
                counters = total(arm.measured(length))
                rows.append(
                    Summary(
                        drafter=arm.name,
                        length=length,
                        speedup=ratio,
                        verdict=verdict(ratio),
                        eligible=disqualification(results, arm) is None,
                        acceptance_rate=counters.acceptance_rate,
                        mean_accepted_length=counters.mean_accepted_length,
                        position_acceptance_rates=_trimmed(counters.position_acceptance_rates),
                    )
                )
    return rows


def recommend(
    results: Results, *, without: Collection[str] = (), confirmed: Arm | None = None
) -> Recommendation:
    """The sweep's choice among the drafters but `without`, with `confirmed`'s figures if given."""
    ranked = sorted(
        (row for row in summarise(results) if row.eligible and row.drafter not in without),
        key=lambda row: -row.speedup.value,
    )
    cautions = [
        f"{arm.name} {why}, so it is ruled out."
        for arm in results.drafters
        if (why := disqualification(results, arm))
    ]
    faster = [row for row in ranked if row.verdict == "faster"]
    if not faster:
        return Recommendation(
            drafter=NONE,
            reason=_why_none(ranked),
            ties=[label(row.drafter, row.length) for row in ranked if row.verdict == "tie"],
            cautions=cautions + _wins_somewhere(results, ranked),
        )
    best = faster[0]
    held = next((row for row in faster if row.drafter == results.incumbent), best)
    if held is not best and _ties(results, held, best):
        cautions.append(f"{best.drafter} does not clearly beat {held.drafter}, which stays.")
        best = held
    tied = [row for row in faster if _ties(results, row, best)]
    # At equal speed `auto` is the safer choice, since it follows the traffic.
    winner = next((r for r in tied if r.drafter == best.drafter and r.length == AUTO), best)
    arm = results.arm(winner.drafter)
    gain = (confirmed and confirmed_speedup(results, confirmed)) or winner.speedup
    reason = f"{label(arm.name, winner.length)} runs at {times(gain)} the speed of no drafter"
    if arm.verification and arm.verification.drafted:
        reason += ", with the output unchanged."
    else:
        reason += "."
        cautions.append(
            "It drafted nothing in the output check. Run `draftgate verify` with a higher "
            "--max-tokens."
        )
    if confirmed:
        reason += _how_confirmed(arm)
    if winner is not best:
        reason += (
            f" In the sweep it tied with length {best.length}, and it adapts when the traffic "
            "changes."
        )
    for concurrency in results.workload.concurrency:
        ratio = against_baseline(results, confirmed or arm, winner.length, concurrency)
        if ratio and verdict(ratio) == "slower":
            cautions.append(
                f"At concurrency {concurrency} it is slower than no drafter: {times(ratio)}."
            )
    fixed = next(r.length for r in (winner, *ranked) if r.drafter == arm.name and r.length != AUTO)
    return Recommendation(
        drafter=arm.name,
        length=winner.length,
        candidate_lengths=_candidates(results, arm, winner.length, fixed),
        speedup=gain,
        confirmed=confirmed is not None,
        reason=reason,
        ties=[label(row.drafter, row.length) for row in tied if row is not winner],
        cautions=cautions,
        speculative_config={**arm.speculative_config, "num_speculative_tokens": fixed},
    )


def _how_confirmed(arm: Arm) -> str:
    how = " That is the written config, measured in an engine of its own"
    if arm.warmed_on:
        how += f" that had answered {arm.warmed_on} other prompts"
    elif arm.method == "suffix" and arm.speculative_config.get(SUFFIX_CACHE) != 0:
        how += ", but without drafts from other requests' outputs, which may add to it"
    return f"{how}."


def _candidates(results: Results, arm: Arm, length: Length, best_fixed: int) -> list[int]:
    """The fewest to declare: each costs graphs, and the longest costs memory at every length."""
    if length == AUTO:
        won = {_fastest_length(results, arm, streams) for streams in results.workload.concurrency}
        # On mixed traffic `auto` can gain where every fixed length loses, and it needs one.
        kept = [0, *(sorted(won - {0}) or [best_fixed])]
    else:
        kept = [length]
    if kept[-1] in arm.needs_longer:
        kept += [k for k in arm.candidates if k > kept[-1] and k not in arm.needs_longer][:1]
    return kept if len(kept) > 1 else []


def _fastest_length(results: Results, arm: Arm, concurrency: int) -> int:
    """0 where none is faster than no drafter."""
    gains = {0: 1.0}
    for length in arm.lengths:
        if length != AUTO and (ratio := against_baseline(results, arm, length, concurrency)):
            gains[length] = ratio.value
    return max(sorted(gains), key=lambda length: gains[length])


def _trimmed(rates: tuple[float | None, ...]) -> list[float | None]:
    """An engine counts as many positions as its longest length has."""
    reached = max((index + 1 for index, rate in enumerate(rates) if rate is not None), default=0)
    return list(rates[:reached])


def _ties(results: Results, one: Summary, other: Summary) -> bool:
    ours, theirs = (results.arm(row.drafter).measured(row.length) for row in (one, other))
    ratio = speedup(ours, theirs)
    return ratio is not None and verdict(ratio) == "tie"


def _why_none(ranked: list[Summary]) -> str:
    if not ranked:
        return "No drafter can be recommended."
    best = ranked[0]
    closest = f"The best, {label(best.drafter, best.length)}, runs at {times(best.speedup)}"
    if best.verdict == "slower":
        return f"No drafter beats none. {closest}."
    advice = " More --repeats may settle it." if _within_reach(best) else ""
    return f"No drafter clearly beats none. {closest}: a tie.{advice}"


def _within_reach(row: Summary) -> bool:
    return (row.speedup.high or row.speedup.value) >= SMALLEST_DIFFERENCE


def after_a_tie(results: Results) -> list[str]:
    """What to do next where `none` is recommended although a drafter may be as fast."""
    close = [row for row in results.summary if row.eligible and _within_reach(row)]
    if not (close and results.recommendation and results.recommendation.drafter == NONE):
        return []
    best = max(close, key=lambda row: row.speedup.value)
    return [
        "The written config serves with no drafter. To measure more, run the same command with "
        f"--repeats {2 * results.workload.repeats}: what is measured is kept. To let live traffic "
        f"decide, serve it with --drafter {shlex.quote(best.drafter)} --spec-tokens auto, and "
        "watch the gain ratio."
    ]


def _wins_somewhere(results: Results, ranked: list[Summary]) -> list[str]:
    """A drafter that loses overall may still suit someone who runs at one concurrency."""
    cautions = []
    for concurrency in results.workload.concurrency:
        wins = [
            (ratio, label(row.drafter, row.length))
            for row in ranked
            if (
                ratio := against_baseline(
                    results, results.arm(row.drafter), row.length, concurrency
                )
            )
            and verdict(ratio) == "faster"
        ]
        if wins:
            ratio, name = max(wins, key=lambda win: win[0].value)
            cautions.append(
                f"Taken alone at concurrency {concurrency}, {name} looks faster: {times(ratio)}."
            )
    return cautions
