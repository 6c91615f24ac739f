"""What the length controller is told about one engine step."""

from collections.abc import Mapping
from operator import mul
from typing import NamedTuple


class Copying(NamedTuple):
    """What a lookup did to a step."""

    drafters_part: "Step"
    """The step as the requests that kept the drafter's draft saw it."""
    extra_seconds: float
    """What the step took beyond its `seconds`, for drafts of another length than the drafter's."""
    drafter_seconds: float


class Step:
    """`length` is the proposal length under which this step's drafts were made.

    `drafted` counts the decoding requests that had a proposal, by the draft tokens verified.
    `emitted` counts all decoding requests, by the tokens gained: those accepted, plus one.
    `seconds` is the time since the step before ended, idleness aside. It is `steady` unless it
    straddles a change of length. `prefill` counts the step's tokens that were not decoding.
    """

    upkeep: float | None = 0.0
    """The seconds that skipping the drafter would have saved. None if it ran and was not timed."""
    mending: float = 0.0
    """The share of its tokens that were computed again, to mend a cached prompt."""
    whole_requests: "Step | None" = None
    """The drafter's part as its requests with whole caches saw it, if some have holes."""
    copying: Copying | None = None
    """With it, `drafted` and `seconds` are as if every draft had had the drafter's length."""

    def __init__(
        self,
        length: int,
        drafted: Mapping[int, int],
        emitted: Mapping[int, int],
        seconds: float,
        steady: bool = True,
        prefill: int = 0,
    ) -> None:
        self.length, self.drafted, self.emitted = length, drafted, emitted
        self.seconds, self.steady, self.prefill = seconds, steady, prefill
        self.requests = sum(emitted.values())
        self.tokens: int = sum(map(mul, emitted, emitted.values()))
        self.draft_tokens: int = sum(map(mul, drafted, drafted.values()))

    @property
    def drafters_part(self) -> "Step":
        return self.copying.drafters_part if self.copying else self
