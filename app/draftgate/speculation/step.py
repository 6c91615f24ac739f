"""What the length controller is told about one engine step."""

from collections.abc import Mapping
from operator import mul


class Step:
    """`length` is the proposal length under which this step's drafts were made.

    `drafted` counts the decoding requests that had a proposal, by the draft tokens verified.
    `emitted` counts all decoding requests, by the tokens gained: those accepted, plus one.
    `seconds` is the time since the step before ended, idleness aside. In a `steady` step that is
    the cost of `length` alone, with no prefill and no change of length.
    """

    def __init__(
        self,
        length: int,
        drafted: Mapping[int, int],
        emitted: Mapping[int, int],
        seconds: float,
        steady: bool = True,
    ) -> None:
        self.length, self.drafted, self.emitted = length, drafted, emitted
        self.seconds, self.steady = seconds, steady
        self.requests = sum(emitted.values())
        self.tokens: int = sum(map(mul, emitted, emitted.values()))
        self.draft_tokens: int = sum(map(mul, drafted, drafted.values()))
