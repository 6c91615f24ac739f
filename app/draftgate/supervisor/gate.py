"""Admission to a model's engine: pass, hold or refuse, and interrupt those inside."""

import asyncio
import contextlib
import enum
import time
from collections import deque
from collections.abc import AsyncIterator, Hashable, Iterator
from dataclasses import dataclass

from draftgate.supervisor.process import EngineProcess
from draftgate.supervisor.suspects import ON_TRIAL, Suspects

# For at most this long after a restart, the suspects have the engine to themselves, one at a time.
_SINGLE_FILE_SECONDS = 5
# A request may do its harm after its client has left.
_AFTERLIFE_SECONDS = 10


@dataclass
class Unavailable(Exception):
    code: str
    message: str
    wait: int
    """Seconds after which the client should try again."""


@dataclass
class Quarantined(Exception):
    """The request, or a copy of it, has been found to kill the engine."""

    seconds: float
    tried: bool


class Reason(enum.Enum):
    ENGINE_LOST = enum.auto()
    SHUTDOWN = enum.auto()
    CLIENT_GONE = enum.auto()


@dataclass
class Interrupted(Exception):
    reason: Reason


class Ticket:
    """One request's place with a model."""

    def __init__(self, key: Hashable = None) -> None:
        self.key = object() if key is None else key
        """The same for copies of a request."""
        self.engine: EngineProcess | None = None
        self.answered = False
        self.convicted = False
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
    def __init__(self, name: str, limit: int, hold_timeout: float, quarantine: float = 0) -> None:
        self._name, self._limit, self._hold_timeout = name, limit, hold_timeout
        self._tickets: set[Ticket] = set()
        self._engine: EngineProcess | None = None
        self._refusal: tuple[str, str, int] | None = None
        self._shut = False
        self._changed = asyncio.Event()
        self._suspects = Suspects(quarantine)
        self._last_engine: EngineProcess | None = None
        self._entered: dict[Ticket, float] = {}
        self._abandoned: deque[tuple[Hashable, float]] = deque(maxlen=limit)
        self._repeated: bool | None = None
        """Of the last engine's failure, once it is noted."""
        self._single_file_until = 0.0
        self._turn: Ticket | None = None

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
        if (last := self._last_engine) and engine is not last:
            now = time.monotonic()
            self._suspects.resume(now, same_drafter=engine.drafter == last.drafter)
            self._single_file_until = now + _SINGLE_FILE_SECONDS
            self._abandoned.clear()
        self._last_engine, self._repeated, self._turn = engine, None, None
        self._change(engine, None)

    def failed_as_before(self) -> bool:
        """Whether the engine that has just failed held a request that an earlier one died with."""
        self._note_failure()
        return bool(self._repeated)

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
    def ticket(self, key: Hashable = None) -> Iterator[Ticket]:
        if len(self._tickets) >= self._limit:
            raise Unavailable(
                "queue_full",
                f"The model '{self._name}' already has {self._limit} requests, its "
                "max_queued_requests. Try again shortly.",
                1,
            )
        ticket = Ticket(key)
        self._tickets.add(ticket)
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)
            self._leave(ticket)

    async def admit(self, ticket: Ticket, *, again: bool = False) -> EngineProcess:
        while True:
            self._note_failure()
            seconds = self._suspects.refused_for(ticket.key, time.monotonic())
            if seconds or ticket.convicted:
                raise Quarantined(seconds, tried=again)
            if not self.is_open:
                await self._wait_until_open()
            elif self._may_enter(ticket):
                break
            else:
                await asyncio.sleep(0.05)
        assert self._engine
        ticket.engine, self._entered[ticket] = self._engine, time.monotonic()
        return self._engine

    def _may_enter(self, ticket: Ticket) -> bool:
        """Those on trial always go one at a time, so that a failure points to one of them."""
        now, suspects = time.monotonic(), self._suspects
        single_file = now < self._single_file_until
        if not single_file and suspects.strikes(ticket.key, now) < ON_TRIAL:
            return True
        fewest = 1 if single_file else ON_TRIAL

        def is_due(each: Ticket) -> bool:
            return each in self._tickets and suspects.strikes(each.key, now) >= fewest

        if not (self._turn and is_due(self._turn)):
            due = filter(is_due, self._tickets)
            self._turn = max(due, key=lambda each: suspects.likelihood(each.key, now), default=None)
        if not self._turn:
            self._single_file_until = 0
        return self._turn in (ticket, None)

    def _leave(self, ticket: Ticket) -> None:
        if not ticket.answered:
            self._note_failure()
        was_inside = self._entered.pop(ticket, None) is not None
        if ticket.answered:
            self._suspects.acquit(ticket.key)
        elif was_inside:
            self._abandoned.append((ticket.key, time.monotonic()))

    def _note_failure(self) -> None:
        """Once, by whoever comes first: a request may see a failure before the supervisor does."""
        if self._repeated is not None or not (self._last_engine and self._last_engine.fault.done()):
            return
        now = time.monotonic()
        held = {key: left for key, left in self._abandoned if now - left < _AFTERLIFE_SECONDS}
        held |= {ticket.key: entered for ticket, entered in self._entered.items()}
        self._repeated = any(self._suspects.strikes(key, now) for key in held)
        culprit = self._suspects.failed(held, now)
        for ticket in self._entered:
            ticket.convicted = ticket.key == culprit
        self._entered.clear()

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
