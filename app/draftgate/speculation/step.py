"""What the length controller is told about one engine step."""

from collections.abc import Mapping
from operator import mul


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
    """The step as its requests with whole drafter caches saw it, if some have holes."""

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
