"""The kinds of match that a request can have in a step, and what came of them."""

from bisect import bisect_right
from typing import Literal, NamedTuple, get_args

Source = Literal["drafter", "lookup", "prediction", "padding"]
"""Of a draft token. Padding fills a row up to the length that its batch shares."""
SOURCES: tuple[Source, ...] = get_args(Source)

SIZES = (2, 3, 5, 8)
"""Matches are told apart by the largest of these that they reach, in tokens."""
RESUMED = 1
"""Stands for the size where a copy has just broken off, and goes on past the difference."""


class Kind(NamedTuple):
    source: Source
    size: int


NO_MATCH = Kind("drafter", 0)
KINDS = tuple(Kind(source, size) for source in SOURCES[1:3] for size in (RESUMED, *SIZES))


def kind_of(source: Source, size: int) -> Kind:
    return Kind(source, SIZES[bisect_right(SIZES, size) - 1]) if size >= SIZES[0] else NO_MATCH


class Row(NamedTuple):
    """One request's part in a step."""

    kind: Kind
    copied: bool
    """Whether the draft came from the match, and not from the drafter."""
    drafted: int
    """The tokens verified, padding aside."""
    accepted: int
