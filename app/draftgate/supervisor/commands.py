"""What others may ask of a model's supervisor. It carries them out one at a time, in order."""

import asyncio
import time
from dataclasses import dataclass, field

from draftgate.drafters.resolved import ResolvedModel
from draftgate.speculation.setting import Length
from draftgate.supervisor.choice import Choice


@dataclass(eq=False, kw_only=True)
class Command:
    started: float = field(default_factory=time.time)
    finished: float | None = None
    error: str | None = None
    _done: asyncio.Event = field(default_factory=asyncio.Event)

    def finish(self, error: str | None) -> None:
        if self.finished is None:
            self.finished, self.error = time.time(), error
            self._done.set()

    async def outcome(self) -> str | None:
        """Waits for its end, and gives the error if it failed."""
        await self._done.wait()
        return self.error


@dataclass(eq=False)
class Swap(Command):
    """Drain the engine, and start another in its place."""

    previous: str
    choice: Choice
    resolved: ResolvedModel | None = None
    """The model's new settings, where a reload brings some."""
    devices: tuple[int, ...] | None = None
    selects: bool = True
    """False for a mere restart, which does not accept a fallback."""


@dataclass(eq=False)
class Adjust(Command):
    """Changes that need no new engine. If the length cannot be set, none is made."""

    length: Length | None = None
    """For the engine that runs, and any restart of it."""
    keeps_drafter: bool = False
    """Makes the drafter that serves the selected one, which accepts a fallback."""
    resolved: ResolvedModel | None = None
    """New settings. Those that an engine starts with wait for its next start."""
