"""What the engine process and the scheduler in vLLM's EngineCore process tell each other."""

from draftgate.messages.launch import Message
from draftgate.speculation.setting import Length

DIRECTIVE_VARIABLE = "DRAFTGATE_LENGTH_PLAN"
"""Carries the `Directive`. vLLM's `additional_config` would do, but it keys the compile cache."""
UTILITY = "draftgate_length"
"""The method added to EngineCore, which answers with a `Readout`."""


class Directive(Message):
    """What the engine process asks of the scheduler."""

    candidates: tuple[int, ...] = ()
    """Empty when vLLM keeps the length, and only requests lower it."""
    start: int = 0
    auto: bool = False
    per_request: bool = False


class Readout(Message):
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
    cramped: bool = False
    """Whether the drafter's next trial waits for room in the KV cache."""
    decode_steps: int = 0
    decode_tokens: int = 0
    """These two are released fields that stay 0: the engine process counts decode steps."""
