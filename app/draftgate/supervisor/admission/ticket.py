"""One request's place with a model, by which it can be interrupted."""

import asyncio
import contextlib
import enum
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass

from draftgate.supervisor.engine.process import EngineProcess


class Reason(enum.Enum):
    ENGINE_LOST = enum.auto()
    SHUTDOWN = enum.auto()
    CLIENT_GONE = enum.auto()


@dataclass
class Interrupted(Exception):
    reason: Reason


class Ticket:
    def __init__(self, key: Hashable, release: Callable[["Ticket"], None], *, urgent: bool) -> None:
        self.key = key
        """The same for copies of a request."""
        self.urgent = urgent
        """An operator's call, such as a wake-up, that the other requests may be waiting for."""
        self.engine: EngineProcess | None = None
        self.answered = False
        self.convicted = False
        self.failures = 0
        """Of engines that held it, since it last made headway."""
        self.losses: list[float] = []
        """The times of all of those."""
        self.can_go_on: Callable[[], bool] = lambda: False
        """Whether it is a stream that another engine could continue."""
        self.held_since: float | None = None
        self._woken: asyncio.Future[None] | None = None
        self.hurried = asyncio.Event()
        """Set once the engine is wanted for something else, and must not wait for the client."""
        self._release = release
        self._scope: asyncio.Timeout | None = None
        self._reason: Reason | None = None

    async def wait(self) -> None:
        """Until the gate calls `wake`, as it does when it is worth asking again."""
        self._woken = asyncio.get_running_loop().create_future()
        await self._woken

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def hurry(self) -> None:
        self.hurried.set()

    def interrupt(self, reason: Reason) -> None:
        # Losing the engine spoils one attempt. The other reasons are final.
        if self._reason in (None, Reason.ENGINE_LOST):
            self._reason = reason
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)

    @contextlib.asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """A block that `interrupt` ends with `Interrupted`, wherever it is waiting."""
        if self._reason not in (None, Reason.ENGINE_LOST):
            raise Interrupted(self._reason)
        self._reason = None
        self.hurried.clear()
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if self._reason is None:
                raise
            raise Interrupted(self._reason) from None
        finally:
            self._scope = self.engine = None
            self._release(self)
