"""What the scheduler and the workers tell each other, inside vLLM's own messages."""

from typing import Literal, NamedTuple

ORDER = "draftgate_order"
"""An attribute of a `SchedulerOutput`. All ranks get the same, so none drafts alone."""

Order = Literal["run", "time", "skip"]


class Lap(NamedTuple):
    """The drafter's time in a step of so many tokens."""

    tokens: int
    seconds: float


class Receipt(NamedTuple):
    """From a worker that can obey."""

    cached: bool
    """Whether the drafter keeps a cache, in which skipping leaves holes."""
    lap: Lap | None
    """The latest that has ended since the last receipt. On a GPU it is an earlier step's."""


class SignedIds(list[str]):
    """Carries a receipt as the `req_ids` of a `ModelRunnerOutput`, which takes no new attribute."""

    receipt: Receipt
