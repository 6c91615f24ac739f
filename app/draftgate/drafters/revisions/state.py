"""A folder's `state.json`, a stored format: within a version, fields are only added."""

import time
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from draftgate.messages.updates import BASE
from draftgate.speculation.trial import Verdict

FORMAT_VERSION = 1
_HISTORY = 100


class Event(BaseModel):
    time: float = Field(default_factory=time.time)
    revision: str
    result: Verdict | Literal["selected", "pinned", "unpinned"]
    against: str | None = None
    """For a trial, the revision that served."""
    old_accepted: float | None = None
    new_accepted: float | None = None
    """Tokens a step, at `length`."""
    length: int | None = None
    pairs: int | None = None
    """Of turns."""


class State(BaseModel):
    # What a later release adds survives this one's writes.
    model_config = ConfigDict(extra="allow")

    format_version: Literal[1] = 1
    serving: str = BASE
    pinned: bool = False
    trying: str | None = None
    judged: list[str] = []
    """The revisions that get no trial: they have had one, or a later one has."""
    history: list[Event] = []
    trained_until: float | None = None
    """The time of the last captured request that a round has taken."""
    prompts_digest: str | None = None
    """Of the last round's prompt file."""

    @property
    def fallbacks(self) -> list[str]:
        """The one that serves, and then those before it. None that an operator has left is."""
        served: list[str] = []
        for event in self.history:
            if event.result in ("selected", "pinned"):
                is_known = event.revision in served
                del served[served.index(event.revision) if is_known else -1 :]
            if event.result in ("kept", "selected", "pinned"):
                served.append(event.revision)
        return list(dict.fromkeys([self.serving, *reversed(served), BASE]))

    def note(self, event: Event, passed: Iterable[str], present: Iterable[str]) -> None:
        """`passed` get no trial after this."""
        self.history = [*self.history, event][-_HISTORY:]
        self.judged = sorted({*self.judged, *passed} & set(present))
        self.trying = None
