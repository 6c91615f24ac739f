"""The results of `tune` and `verify` as plain text."""

import json
import textwrap

from draftgate.config.schema import NONE
from draftgate.measuring.measurements import Difference, Scenario, Verification
from draftgate.measuring.progress import printable
from draftgate.speculation.setting import Length
from draftgate.tuning.confirmation import tried
from draftgate.tuning.ranking import (
    after_a_tie,
    against_baseline,
    baseline_speed,
    cautions_of_method,
    tied_with,
    times,
    total,
)
from draftgate.tuning.results import Arm, Estimate, Recommendation, Results


def tune_table(results: Results, *, resumable: bool = True) -> str:
    streams = results.workload.concurrency
    heads = [f"{count} stream{'s' * (count > 1)}" for count in streams]
    speeds = [f"{baseline_speed(results, count):.1f} tok/s" for count in streams]
    rows = [
        ["drafter", "length", *heads, "overall (90%)", "accepted", ""],
        [NONE, "", *speeds, "", "", ""],
    ]
    for row in results.summary:
        figures = _figures(results, results.arm(row.drafter), row.length, row.speedup)
        rows.append([*figures, row.verdict if row.eligible else "ruled out"])
    finalists = tried(results)
    confirmed = [
        [*_figures(results, each.arm, each.length, each.speedup), each.outcome]
        for each in finalists
    ]
    lines = [*_aligned(rows + confirmed).split("\n"), ""]
    if confirmed:
        lines.insert(-1 - len(confirmed), "\nAs its config is written, in an engine of its own:")
    lines += [f"{each.arm.name}: {each.arm.error}" for each in finalists if each.arm.error]
    for arm in results.drafters:
        if arm.error:
            lines.append(f"{arm.name}: {arm.error}")
        if arm.verification and not arm.verification.passed:
            lines += [f"{arm.name}: {line}" for line in faults(arm.verification)]
        if arm.changes:
            options = ", ".join(f"{change.option}={change.value}" for change in arm.changes)
            lines.append(f"{arm.name} differs from the baseline in: {options}")
    if winner := results.recommendation:
        lines.append(f"Recommended: {winner.drafter}. {winner.reason}")
        if winner.candidate_lengths:
            lines.append(f"Its candidate lengths: {', '.join(map(str, winner.candidate_lengths))}.")
        if winner.ties:
            lines.append(tied_with(winner))
        lines += winner.cautions + after_a_tie(results) * resumable
    return printable("\n".join([*lines, *cautions_of_method(results)]))


def _figures(results: Results, arm: Arm, length: Length, overall: Estimate | None) -> list[str]:
    ratios = (against_baseline(results, arm, length, n) for n in results.workload.concurrency)
    accepted = total(arm.measured(length)).acceptance_rate
    return [
        arm.name,
        str(length),
        *(f"{ratio.value:.2f}×" if ratio else "" for ratio in ratios),
        times(overall) if overall else "",
        "" if accepted is None else f"{accepted:.0%}",
    ]


def config_comment(name: str, winner: Recommendation, command: str) -> str:
    """The head of the written config."""
    text = f"`draftgate {command}` selected {winner.drafter} for {name}. {winner.reason}"
    return "".join(
        f"# {line}\n" for line in textwrap.wrap(printable(text), 98, break_on_hyphens=False)
    )


def verify_table(drafter: str, verification: Verification) -> str:
    rows = [["scenario", "requests", "tokens", "drafted", "ties", "divergences", ""]]
    for s in verification.scenarios:
        counts = (s.requests, s.tokens_compared, s.draft_tokens, s.count("tie"))
        rows.append([s.name, *map(str, counts), str(s.count("divergence")), outcome(s)])
    lines = [_aligned(rows), ""]
    lines += [f"{s.name}: {s.note}" for s in verification.scenarios if s.note]
    lines += _differences(verification, "tie") + faults(verification)
    subject = f"{drafter} at length {verification.length}"
    if not verification.passed:
        lines.append(f"FAILED: {subject} does not give the output that the model gives alone.")
    elif not verification.drafted:
        lines.append(f"{subject} drafted nothing, so nothing was checked. Raise --max-tokens.")
    else:
        ties = any(scenario.differences for scenario in verification.scenarios)
        but = ", but for numeric ties" if ties else ""
        lines.append(f"Passed: {subject} leaves the output unchanged{but}.")
    return printable("\n".join(lines))


def outcome(scenario: Scenario) -> str:
    if not scenario.passed:
        return "failed"
    return "passed" if scenario.requests else "skipped"


def describe(difference: Difference) -> str:
    before, expected, got = (
        json.dumps(text, ensure_ascii=False)
        for text in (difference.before, difference.expected, difference.got)
    )
    if difference.is_draw:
        why = "Both were drawn with the same seed."
    elif difference.margin is None:
        why = "The tokens agree, but the answers end differently."
    else:
        bound = "at least " * difference.margin_is_lower_bound
        why = f"The model prefers its own by {bound}{difference.margin:.3f} in logprob."
    return (
        f"the prompt at {difference.prompt}, output token {difference.position}, after {before}: "
        f"{expected} with no drafter, {got} with it. {why}"
    )


def faults(verification: Verification) -> list[str]:
    errors = [f"error ({s.name}): {s.error}" for s in verification.scenarios if s.error]
    return errors + _differences(verification, "divergence")


def _differences(verification: Verification, verdict: str) -> list[str]:
    """The first of each scenario."""
    return [
        f"{verdict} ({scenario.name}): {describe(difference)}"
        for scenario in verification.scenarios
        for difference in [d for d in scenario.differences if d.verdict == verdict][:1]
    ]


def _aligned(rows: list[list[str]]) -> str:
    """The first and last columns are words; those between are figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            [first.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), last],
        ).rstrip()
        for first, *figures, last in rows
    )
