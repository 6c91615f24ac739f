"""Decides a drafter's proposal length: its setting, where it starts, and its candidates.

The check, the supervisor, the engine and the scheduler all read these from here.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Self

Length = int | Literal["auto"]
AUTO: Literal["auto"] = "auto"


@dataclass(frozen=True)
class Setting:
    length: Length | None
    """As the operator asked. None leaves it to vLLM."""
    default: int
    """The drafter's own length, or the candidate above 0 that is nearest to it."""
    candidates: tuple[int, ...]
    """Ascending. Empty for a plain fixed length."""

    @classmethod
    def decide(cls, length: Length | None, own: int, candidates: Collection[int]) -> Self:
        """`own` is the length that the checkpoint or the method suggests."""
        lengths = set(candidates)
        if isinstance(length, int) and (lengths or length == 0):
            lengths.add(length)
        nearest = min(sorted(lengths - {0}), key=lambda other: abs(other - own), default=own)
        return cls(length, nearest, tuple(sorted(lengths)))

    @property
    def start(self) -> int:
        """The length of the first step. `auto` starts by drafting."""
        return self.length if isinstance(self.length, int) else self.default

    @property
    def steered(self) -> tuple[int, ...]:
        """The lengths that our scheduler sets. Empty where vLLM's own keeps the only one."""
        return self.candidates if self.auto_is_offered or 0 in self.candidates else ()

    @property
    def auto_is_offered(self) -> bool:
        return AUTO in offered(self.candidates)

    @property
    def auto(self) -> bool:
        return self.length == AUTO and self.auto_is_offered

    @property
    def longest(self) -> int | None:
        """The length that vLLM is set up for. None leaves it to vLLM."""
        return max(self.candidates, default=0) or self.fixed

    @property
    def fixed(self) -> int | None:
        """The length of an engine in which it cannot vary. vLLM takes no 0."""
        if self.length is None and not self.candidates:
            return None
        return self.start or self.default


def offered(candidates: Collection[int]) -> list[Length]:
    """What can be set live."""
    return [*candidates, AUTO] if len(candidates) > 1 else [*candidates]


def opening(candidates: Collection[int], start: int) -> int:
    """Where `auto` begins in an engine that started at `start`."""
    return start or min(length for length in candidates if length)
