"""Admission to a model's engine: pass, hold or refuse, and interrupt those inside."""

import asyncio
import contextlib
import enum
import time
from collections import deque
from collections.abc import AsyncIterator, Hashable, Iterator
from dataclasses import dataclass

from draftgate.supervisor.process import EngineProcess
from draftgate.supervisor.suspects import Suspects

# A request may do its harm after its client has left.
_AFTERLIFE_SECONDS = 10
# Ends the tries of a request that no trial can convict.
_MOST_FAILURES = 8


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

    def __init__(self, key: Hashable = None, *, urgent: bool = False) -> None:
        self.key = object() if key is None else key
        """The same for copies of a request."""
        self.urgent = urgent
        """An operator's call, such as a wake-up, that the other requests may be waiting for."""
        self.engine: EngineProcess | None = None
        self.answered = False
        self.convicted = False
        self.failures = 0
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
        self._failure_is_noted = False
        self._trial = self._suspects.trial(())
        self._turn_ends = 0.0

    def set_limits(self, limit: int, hold_timeout: float, quarantine: float) -> None:
        self._limit, self._hold_timeout, self._suspects.quarantine = limit, hold_timeout, quarantine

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
            self._trial = self._suspects.trial([ticket.key for ticket in self._tickets])
            self._turn_ends = now + self._trial.turn
            self._abandoned.clear()
        self._last_engine, self._failure_is_noted = engine, False
        self._change(engine, None)

    def failure_series(self) -> int:
        """The same as for the failure before, if one request could explain both."""
        self._note_failure()
        return self._suspects.series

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
    def ticket(self, key: Hashable = None, *, urgent: bool = False) -> Iterator[Ticket]:
        if len(self._tickets) >= self._limit and not urgent:
            raise Unavailable(
                "queue_full",
                f"The model '{self._name}' already has {self._limit} requests, its "
                "max_queued_requests. Try again shortly.",
                1,
            )
        ticket = Ticket(key, urgent=urgent)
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
            if seconds or ticket.convicted or ticket.failures >= _MOST_FAILURES:
                raise Quarantined(seconds, tried=again)
            if ticket.urgent and (draining := self._draining_engine()):
                ticket.engine = draining
                return draining
            if not self.is_open:
                await self._wait_until_open()
            elif self._may_enter(ticket):
                break
            else:
                await asyncio.sleep(0.05)
        assert self._engine
        ticket.engine, self._entered[ticket] = self._engine, time.monotonic()
        return self._engine

    def _draining_engine(self) -> EngineProcess | None:
        engine = self._last_engine
        lives = engine is not None and not engine.fault.done()
        return engine if lives and not self.is_open and self.in_use() else None

    def _may_enter(self, ticket: Ticket) -> bool:
        now, trial = time.monotonic(), self._trial
        while trial.groups:
            present = any(each.key in trial.groups[0] for each in self._tickets)
            if present and now < self._turn_ends:
                return ticket.key in trial.groups[0]
            if not trial.clears:
                del trial.groups[: None if now >= self._turn_ends else 1]
                continue
            for key in trial.groups.pop(0):
                if present:
                    self._suspects.acquit(key)
            self._turn_ends = now + trial.turn
        return True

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
        if self._failure_is_noted or not (self._last_engine and self._last_engine.fault.done()):
            return
        self._failure_is_noted, now = True, time.monotonic()
        held = {key: left for key, left in self._abandoned if now - left < _AFTERLIFE_SECONDS}
        held |= {ticket.key: entered for ticket, entered in self._entered.items()}
        # A copy that its client sent anew was not there for a trial. One on trial is among the
        # cleared alone.
        exposed = {ticket.key for ticket in self._entered if not ticket.failures}
        exposed |= self._trial.groups[0] if self._trial.groups and self._trial.clears else set()
        culprit = self._suspects.failed(held, now, exposed)
        for ticket in self._entered:
            ticket.convicted, ticket.failures = ticket.key == culprit, ticket.failures + 1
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
