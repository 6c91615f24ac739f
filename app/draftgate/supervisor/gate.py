"""Admission to a model's engine: pass, hold or refuse, and interrupt those inside."""

import asyncio
import contextlib
import enum
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from draftgate.supervisor.process import EngineProcess

# For this long after a restart, second tries go one at a time, so that a request that kills the
# engine does not take the others' last try with it.
_SINGLE_FILE_SECONDS = 10


@dataclass
class Unavailable(Exception):
    code: str
    message: str
    wait: int
    """Seconds after which the client should try again."""


class Reason(enum.Enum):
    ENGINE_LOST = enum.auto()
    SHUTDOWN = enum.auto()
    CLIENT_GONE = enum.auto()


@dataclass
class Interrupted(Exception):
    reason: Reason


class Ticket:
    """One request's place with a model."""

    def __init__(self) -> None:
        self.engine: EngineProcess | None = None
        self._scope: asyncio.Timeout | None = None
        self._reason: Reason | None = None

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
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if self._reason is None:
                raise
            raise Interrupted(self._reason) from None
        finally:
            self._scope = self.engine = None


class Gate:
    def __init__(self, name: str, limit: int, hold_timeout: float) -> None:
        self._name, self._limit, self._hold_timeout = name, limit, hold_timeout
        self._tickets: set[Ticket] = set()
        self._engine: EngineProcess | None = None
        self._refusal: tuple[str, str, int] | None = None
        self._shut = False
        self._opened = 0.0
        self._retrying = Ticket()
        self._changed = asyncio.Event()

    @property
    def in_flight(self) -> int:
        """Held requests included."""
        return len(self._tickets)

    @property
    def is_open(self) -> bool:
        return self._engine is not None and not self._engine.fault.done()

    def in_use(self) -> bool:
        return any(ticket.engine for ticket in self._tickets)

    def open(self, engine: EngineProcess) -> None:
        self._opened = time.monotonic()
        self._change(engine, None)

    def hold(self) -> None:
        self._change(None, None)

    def refuse(self, code: str, why: str, retry_after: int) -> None:
        self._change(None, (code, f"The model '{self._name}' {why}.", retry_after))

    def shut(self) -> None:
        """Refuse for good, whatever the engine does next."""
        self.refuse("shutting_down", "is shutting down", 5)
        self._shut = True

    def interrupt(self, reason: Reason) -> None:
        """End the requests that are with the engine."""
        for ticket in self._tickets:
            if ticket.engine:
                ticket.interrupt(reason)

    async def drained(self) -> None:
        while self.in_use():
            await asyncio.sleep(0.05)

    @contextlib.contextmanager
    def ticket(self) -> Iterator[Ticket]:
        if len(self._tickets) >= self._limit:
            raise Unavailable(
                "queue_full",
                f"The model '{self._name}' already has {self._limit} requests, its "
                "max_queued_requests. Try again shortly.",
                1,
            )
        ticket = Ticket()
        self._tickets.add(ticket)
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)

    async def admit(self, ticket: Ticket, *, again: bool) -> EngineProcess:
        if not self.is_open:
            await self._wait_until_open()
        if again:
            while self._retrying.engine and time.monotonic() - self._opened < _SINGLE_FILE_SECONDS:
                await asyncio.sleep(0.05)
                await self._wait_until_open()
            self._retrying = ticket
        assert self._engine
        ticket.engine = self._engine
        return self._engine

    async def _wait_until_open(self) -> None:
        try:
            async with asyncio.timeout(self._hold_timeout):
                while not self.is_open:
                    if self._refusal:
                        raise Unavailable(*self._refusal)
                    await self._changed.wait()
        except TimeoutError:
            raise Unavailable(
                "hold_timeout",
                f"The model '{self._name}' is restarting, and was not back within its "
                f"hold_timeout of {self._hold_timeout:g} s. Try again.",
                5,
            ) from None

    def _change(self, engine: EngineProcess | None, refusal: tuple[str, str, int] | None) -> None:
        if not self._shut:
            self._engine, self._refusal = engine, refusal
            self._changed.set()
            self._changed = asyncio.Event()
