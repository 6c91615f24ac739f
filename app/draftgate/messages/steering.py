"""What the engine process, vLLM's scheduler and its workers tell each other about the length."""

from typing import Literal, NamedTuple

from draftgate.messages.launch import LookupState, Message
from draftgate.speculation.counters import Counters
from draftgate.speculation.setting import Length

ACTION = "draftgate_action"
"""An attribute of a `SchedulerOutput`. All ranks get the same, so none drafts alone."""

ORDER = "draftgate_lookup"
"""Another, which holds a `LookupOrder`."""

DrafterAction = Literal["run", "time", "skip"]

PREDICTION = "draftgate_prediction"
"""In a request's `extra_args`, its prediction's tokens. They are bytes, which no client can send.
In the `trace_headers` of its outputs, how many of them were accepted and rejected so far."""

SETTINGS_VARIABLE = "DRAFTGATE_LENGTH_PLAN"
"""Carries `LengthSettings`. vLLM's `additional_config` would do, but keys the compile cache."""
UTILITY = "draftgate_length"
"""The method added to EngineCore, which answers with a `LengthReport`."""


class DrafterTiming(NamedTuple):
    """The drafter's time in a step of so many tokens."""

    tokens: int
    seconds: float
    length: int = 0


class Hint(NamedTuple):
    """What should follow a request's text, of which the scheduler may not have seen the end."""

    known: int
    """The length of the text that it has seen."""
    tokens: list[int]


class LookupOrder(NamedTuple):
    """What the workers are to draft after a step."""

    head: int
    """The drafter's own length, which may be below the step's."""
    sizes: int | None
    """Bit n says to copy after a match of n tokens. None where the workers do not search."""
    hints: dict[str, Hint] | None
    """By request. None where the scheduler replaces the drafts itself."""
    timed: bool


class WorkerReport(NamedTuple):
    """From a worker that can skip and time its drafter."""

    cached: bool
    """Whether the drafter keeps a cache, in which skipping leaves holes."""
    timing: DrafterTiming | None
    """The latest that has ended since the last report. On a GPU it is an earlier step's."""
    merges: bool = False
    """Whether it follows a `LookupOrder`."""


class IdsWithReport(list[str]):
    """Carries a report as the `req_ids` of a `ModelRunnerOutput`, which takes no attribute."""

    report: WorkerReport
    matches: list[int] | None = None
    """For each, the match behind the draft that the step verified. Negative if not copied from."""


class LengthSettings(Message):
    """What the engine process asks of the scheduler."""

    candidates: tuple[int, ...] = ()
    """Empty when vLLM keeps the length, and only requests lower it."""
    start: int = 0
    auto: bool = False
    per_request: bool = False
    lookup: bool | None = False
    """Whether to copy from a request's own text. None: while the length is `auto`."""
    is_lookup: bool = False
    """Whether the drafter is one itself."""
    lookup_length: int = 0
    """A length beyond the candidates, for copies alone."""
    no_copies: str | None = None
    """Why no draft may be replaced, even by a prediction."""
    updates: bool = False
    """Whether the head may get new weights."""

    @property
    def lengths(self) -> tuple[int, ...]:
        """All that a step may verify."""
        return (*self.candidates, self.lookup_length) if self.lookup_length else self.candidates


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
    """False once a fault has left a gap in `counts`."""
    counts: Counters
    """Those that only the scheduler knows: the tokens allowed, and the drafts by source."""
    lookup: LookupState
    unskippable: str | None = None
    """Why the drafter runs at length 0."""
    lacks_kv_room: bool = False
    """Whether the drafter's next trial waits for room in the KV cache."""
