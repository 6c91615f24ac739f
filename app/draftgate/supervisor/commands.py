"""What others may ask of a model's supervisor. It carries them out one at a time, in order."""

import asyncio
import time
from dataclasses import dataclass, field

from draftgate.drafters.resolved import ResolvedModel
from draftgate.speculation.setting import Length
from draftgate.supervisor.setup import Setup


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
    setup: Setup
    is_change: bool = True
    """False for a mere restart or a way back, which has nothing to go back to if it fails."""
    forces: bool = False
    """Whether requests that outlast the drain are cut off, or call the swap off."""


@dataclass(eq=False)
class Park(Command):
    """Drain and stop the engine to free its memory. Requests are held until a `Swap` succeeds."""

    forces: bool


@dataclass(eq=False)
class Adjust(Command):
    """Changes that need no new engine. If the length cannot be set, none is made."""

    length: Length | None = None
    """For the engine that runs, and any restart of it."""
    selected: str | None = None
    """Naming the drafter that serves accepts a fallback."""
    resolved: ResolvedModel | None = None
    """New settings. Those that an engine starts with wait for its next start."""
