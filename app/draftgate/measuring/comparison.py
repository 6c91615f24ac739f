"""Tells a numeric tie from a real divergence between two greedy outputs."""

from collections.abc import Sequence
from typing import Literal

from draftgate.measuring.client import Output
from draftgate.measuring.measurements import Difference

# Logits in bfloat16 move in steps of 0.125 or 0.25, and a batch's shape shifts them by a step or
# two. A lossy verifier soon takes a token that is several nats behind.
DEFAULT_TOLERANCE = 0.5
_EXCERPT = 40


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def compare(prompt: str, expected: Output, got: Output, tolerance: float) -> Difference | None:
    """None if nothing differs. A differing token is given by its id, for the caller to spell."""
    position = shared_length(expected.tokens, got.tokens)
    if position < min(len(expected.tokens), len(got.tokens)):
        top = expected.top_logprobs[position]
        wanted, other = expected.tokens[position], got.tokens[position]
        margin = top[wanted] - top.get(other, min(top.values()))
        verdict: Literal["tie", "divergence"] = "tie" if margin <= tolerance else "divergence"
        return Difference(
            verdict=verdict,
            prompt=prompt,
            position=position,
            expected=str(wanted),
            got=str(other),
            margin=margin,
            margin_is_lower_bound=other not in top,
        )
    # A step that accepts several tokens may run past a stop string; the text is cut all the same.
    same_length = len(expected.tokens) == len(got.tokens) or expected.finish == "stop string"
    if same_length and (expected.text, expected.finish) == (got.text, got.finish):
        return None
    same = shared_length(expected.text, got.text)
    return Difference(
        verdict="divergence",
        prompt=prompt,
        position=position,
        before=expected.text[:same][-_EXCERPT:],
        expected=_ending(expected, same),
        got=_ending(got, same),
    )


def _ending(output: Output, start: int) -> str:
    return f"{output.text[start:][:_EXCERPT]}[{output.finish} after {len(output.tokens)} tokens]"
