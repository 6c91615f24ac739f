"""What the engine process, vLLM's scheduler and its workers tell each other about the length."""

from typing import Literal, NamedTuple

from draftgate.messages.launch import Message
from draftgate.speculation.setting import Length

ACTION = "draftgate_action"
"""An attribute of a `SchedulerOutput`. All ranks get the same, so none drafts alone."""

DrafterAction = Literal["run", "time", "skip"]

SETTINGS_VARIABLE = "DRAFTGATE_LENGTH_PLAN"
"""Carries `LengthSettings`. vLLM's `additional_config` would do, but keys the compile cache."""
UTILITY = "draftgate_length"
"""The method added to EngineCore, which answers with a `LengthReport`."""


class DrafterTiming(NamedTuple):
    """The drafter's time in a step of so many tokens."""

    tokens: int
    seconds: float


class WorkerReport(NamedTuple):
    """From a worker that can skip and time its drafter."""

    cached: bool
    """Whether the drafter keeps a cache, in which skipping leaves holes."""
    timing: DrafterTiming | None
    """The latest that has ended since the last report. On a GPU it is an earlier step's."""


class IdsWithReport(list[str]):
    """Carries a report as the `req_ids` of a `ModelRunnerOutput`, which takes no attribute."""

    report: WorkerReport


class LengthSettings(Message):
    """What the engine process asks of the scheduler."""

    candidates: tuple[int, ...] = ()
    """Empty when vLLM keeps the length, and only requests lower it."""
    start: int = 0
    auto: bool = False
    per_request: bool = False


class LengthReport(Message):
    """What a scheduler answers. Counts run from its start."""

    setting: Length
    current: int
    steerable: bool
    fault: str | None
    stays_off: bool
    seconds: float
    plain_seconds: float
    counting: bool
    """False once a fault has left a gap in `allowed_draft_tokens`."""
    allowed_draft_tokens: int
    unskippable: str | None = None
    """Why the drafter runs at length 0."""
    lacks_kv_room: bool = False
    """Whether the drafter's next trial waits for room in the KV cache."""
