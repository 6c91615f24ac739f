"""What an engine's process leaves in the engine's folder when it fails."""

import re
from typing import Literal

from draftgate.messages.launch import Message

FILES = "failure-{}.json"
"""By process id. Each holds that process's latest."""
ECHOES = re.compile(
    r"initialization failed|EngineDeadError|See (root cause|stack trace)"
    # What the Anthropic route makes of such an error.
    r"|validation errors for ChatCompletionStreamResponse|anthropic\.serving\._StreamError"
)
"""vLLM's errors that only say that another of its processes failed."""

Kind = Literal["bad_config", "refused", "not_found", "memory", "signal", "echo", "other"]
Part = Literal["raised", "possible", "ruled_out"]
"""The drafter's part in a failure. `raised` is under vLLM's code for drafters."""


class Failure(Message):
    cause: str
    time: float
    kind: Kind = "other"
    """`bad_config` is our own refusal of a setting, and `refused` is vLLM's."""
    errno: int | None = None
    drafter: Part = "possible"
