"""Counts of drafting, and the figures that follow from them."""

from dataclasses import dataclass, fields
from itertools import zip_longest
from typing import Any

from draftgate.speculation.lookup.matches import SOURCES


def ratio(part: float, whole: float) -> float | None:
    """A ratio with no data is absent, not 0."""
    return part / whole if whole > 0 else None


@dataclass(frozen=True)
class Counters:
    """Totals over some span. Draft tokens are those that the target verified."""

    output_tokens: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    decode_steps: int = 0
    decode_tokens: int = 0
    allowed_draft_tokens: int = 0
    position_draft_tokens: tuple[int, ...] = ()
    position_accepted_tokens: tuple[int, ...] = ()
    source_drafts: tuple[int, ...] = ()
    """This and the next two are in the order of `SOURCES`."""
    source_draft_tokens: tuple[int, ...] = ()
    source_accepted_tokens: tuple[int, ...] = ()

    def __add__(self, other: "Counters") -> "Counters":
        return self._combine(other, 1)

    def __sub__(self, other: "Counters") -> "Counters":
        return self._combine(other, -1)

    def _combine(self, other: "Counters", sign: int) -> "Counters":
        combined: dict[str, Any] = {}
        for field in fields(self):
            ours, theirs = getattr(self, field.name), getattr(other, field.name)
            if isinstance(ours, tuple):
                pairs = zip_longest(ours, theirs, fillvalue=0)
                combined[field.name] = tuple(a + sign * b for a, b in pairs)
            else:
                combined[field.name] = ours + sign * theirs
        return Counters(**combined)

    @property
    def by_source(self) -> dict[str, "Counters"]:
        columns = (self.source_drafts, self.source_draft_tokens, self.source_accepted_tokens)
        return {
            source: Counters(drafts=drafts, draft_tokens=drafted, accepted_tokens=accepted)
            for source, drafts, drafted, accepted in zip(SOURCES, *columns, strict=False)
        }

    @property
    def of_drafter(self) -> "Counters":
        """The drafts that no lookup replaced."""
        return self.by_source.get("drafter", self)

    @property
    def acceptance_rate(self) -> float | None:
        return ratio(self.accepted_tokens, self.draft_tokens)

    @property
    def mean_accepted_length(self) -> float | None:
        """Counts the token that the target adds to every draft."""
        return ratio(self.drafts + self.accepted_tokens, self.drafts)

    @property
    def position_acceptance_rates(self) -> tuple[float | None, ...]:
        """Accepted at each position ÷ the proposals that were that long."""
        pairs = zip_longest(self.position_accepted_tokens, self.position_draft_tokens, fillvalue=0)
        return tuple(ratio(accepted, drafted) for accepted, drafted in pairs)

    @property
    def tokens_per_step(self) -> float | None:
        return ratio(self.decode_tokens, self.decode_steps)

    @property
    def proposal_length(self) -> float | None:
        return ratio(self.allowed_draft_tokens, self.decode_steps)
