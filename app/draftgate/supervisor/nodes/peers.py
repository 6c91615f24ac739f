"""What a model's supervisor needs of its other nodes. This class is for a model that has none."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from draftgate.config.schema import Model
from draftgate.supervisor.engine.diagnosis import Fault
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.setup import Choice


class Activity(NamedTuple):
    serving: bool
    busy: bool
    """Whether requests are in flight."""


class Peers:
    @contextlib.asynccontextmanager
    async def listening(self, activity: Callable[[], Activity]) -> AsyncIterator[None]:
        """If the server fails meanwhile, the other nodes fail with it."""
        yield

    async def gather(self, model: Model, choice: Choice) -> Fault | None:
        """Returns once every node is there, with no engine left of an earlier run."""
        return None

    def begin(self, engine: EngineProcess, choice: Choice) -> None:
        """The other nodes start their engines, and a fault of theirs is one of `engine`."""

    def end(self, engine: EngineProcess) -> None:
        """The other nodes stop theirs."""

    def mismatch(self, model: Model, choice: Choice) -> str | None:
        """Why the other nodes could not start this, with the remedy."""
        return None

    def require_group(self) -> None:
        """Raises if a node that is needed cannot take part."""

    @property
    def is_being_left(self) -> bool:
        return False
