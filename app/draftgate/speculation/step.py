"""What the length controller is told about one engine step."""

from collections.abc import Mapping
from typing import NamedTuple


class Step(NamedTuple):
    length: int
    """The proposal length under which this step's drafts were made."""
    drafted: Mapping[int, int]
    """Decoding requests that had a proposal, by the number of draft tokens verified."""
    emitted: Mapping[int, int]
    """Decoding requests, by the number of tokens they gained: those accepted, plus one."""
    seconds: float
    """Time since the step before it ended, idleness aside."""
    steady: bool = True
    """Whether `seconds` is the cost of `length` alone: no prefill, and no change of length."""

    @property
    def requests(self) -> int:
        return sum(self.emitted.values())


def total(histogram: Mapping[int, int]) -> int:
    return sum(size * count for size, count in histogram.items())
