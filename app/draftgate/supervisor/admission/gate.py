"""Admission to a model's engine: pass, hold or refuse, and interrupt those inside."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

from draftgate.config.schema import Model
from draftgate.supervisor.admission.quarantine import Quarantine
from draftgate.supervisor.admission.ticket import Reason, Ticket
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.waiting import Notifier


@dataclass
class Unavailable(Exception):
    code: str
    message: str
    wait: int
    """Seconds after which the client should try again."""


class Moved(Exception):
    """A reload has changed where the request must go."""


_LEAST_HOLD = 600.0
_HOLD_IN_STARTS = 3
"""A swap that fails takes two starts, and a start may be slower than the last."""


class Gate:
    def __init__(self, name: str, model: Model, asleep: Callable[[], bool]) -> None:
        self._asleep = asleep
        self.name, self._model = name, model
        self._tickets: dict[Hashable, set[Ticket]] = {}
        self._by_tenant: Counter[str] = Counter()
        self._inside: set[Ticket] = set()
        self._away: set[Ticket] = set()
        """Those that another replica is answering."""
        self._emptied = Notifier()
        self.start_seconds = 0.0
        """The longest that one of the model's engines has taken to start."""
        self._engine: EngineProcess | None = None
        self._last_engine: EngineProcess | None = None
        self._refusal: tuple[str, str, int] | None = None
        self._shut = self._retired = False
        self._quarantine = Quarantine(model.quarantine_seconds, model.max_queued_requests, asleep)
        self._turn_timer: asyncio.TimerHandle | None = None

    def set_limits(self, model: Model) -> None:
        self._model = model
        self._quarantine.set_seconds(model.quarantine_seconds)

    @property
    def hold_timeout(self) -> float:
        return self._model.hold_timeout or max(_LEAST_HOLD, _HOLD_IN_STARTS * self.start_seconds)

    @property
    def last_engine(self) -> EngineProcess | None:
        """The one that serves, or else the last that did."""
        return self._last_engine

    @property
    def in_flight(self) -> int:
        """Held requests included."""
        return self._by_tenant.total()

    @property
    def is_open(self) -> bool:
        return self._engine is not None and not self._engine.fault.done()

    def in_use(self) -> bool:
        return bool(self._inside)

    def failure_series(self) -> int | None:
        return self._quarantine.failure_series()

    def lift_quarantine(self) -> None:
        self._quarantine.lift()

    def open(self, engine: EngineProcess) -> None:
        self._quarantine.watch(engine, self._here())
        self._last_engine = engine
        self._change(engine, None)
        self._next_turn()

    def hold(self) -> None:
        self._change(None, None)

    def refuse(self, code: str, why: str, retry_after: int) -> None:
        self._change(None, (code, f"The model '{self.name}' {why}.", retry_after))

    def shut(self, *, at_once: bool = False) -> None:
        """Refuse for good, whatever the engine does next. `at_once` also ends those inside."""
        self.refuse("shutting_down", "is shutting down", 5)
        self._shut = True
        if at_once:
            for ticket in self._inside | self._away:
                ticket.interrupt(Reason.SHUTDOWN)

    def retire(self) -> None:
        """Sends on whoever waits here, or comes later."""
        self.shut()
        self._retired = True

    def interrupt(self, reason: Reason) -> None:
        """End the requests that are with the engine."""
        for ticket in self._inside:
            ticket.interrupt(reason)

    async def drained(self) -> None:
        await self._emptied.until(lambda: not self._inside)

    async def finished(self) -> None:
        """Until no request is with the engine, or with another replica."""
        await self._emptied.until(lambda: not self.in_flight)

    async def drain(self, streams_get: float | None = None) -> None:
        """Until the engine has done what it can. That waits for no reader, and for no wake-up.

        After `streams_get` seconds, it no longer waits for streams that can be continued.
        """

        def is_empty() -> bool:
            return not self._inside or (self._asleep() and not any(t.urgent for t in self._inside))

        for ticket in self._inside:
            ticket.hurry()
        if not await self._emptied.until(is_empty, streams_get):
            while not (is_empty() or all(ticket.can_go_on() for ticket in self._inside)):
                await self._emptied.changed(timeout=1)  # A stream may have begun meanwhile.

    @contextlib.contextmanager
    def ticket(
        self,
        key: Hashable,
        tenant: str,
        *,
        urgent: bool,
        background: Mapping[str, int] | None = None,
    ) -> Iterator[Ticket]:
        """A full queue still takes a tenant's fair share, and refuses those that have more."""
        counts = self._by_tenant + Counter(background) if background else self._by_tenant
        limit, own = self._model.max_queued_requests, counts[tenant]
        share = limit / (len(counts) + (not own))
        if own >= share and counts.total() >= limit and not urgent:
            raise Unavailable(
                "queue_full",
                f"The model '{self.name}' already has {limit} requests, its "
                "max_queued_requests. Try again shortly.",
                1,
            )
        ticket, copies = (
            Ticket(key, self._release, urgent=urgent),
            self._tickets.setdefault(key, set()),
        )
        copies.add(ticket)
        self._by_tenant[tenant] += 1
        try:
            yield ticket
        finally:
            self._by_tenant[tenant] -= 1
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]
            copies.remove(ticket)
            if not self._by_tenant:
                self._emptied.notify()
            self._quarantine.leave(ticket)
            if not copies:
                del self._tickets[key]
                if key in (self._quarantine.on_turn or ()):
                    self._next_turn()

    async def admit(self, ticket: Ticket, *, again: bool) -> EngineProcess:
        """Call it within the ticket's `attempt`. It may be cancelled, and called again."""
        if again:
            self._quarantine.step_out(ticket)
        while True:
            self._quarantine.require_innocent(ticket, tried=again)
            if ticket.urgent and (engine := self._draining_engine()):
                break
            if not ((engine := self._engine) and self.is_open):
                await self._wait_until_open(ticket)
            elif (on_turn := self._quarantine.on_turn) is None or ticket.key in on_turn:
                self._quarantine.enter(ticket)
                break
            else:
                await ticket.wait()
        ticket.engine, ticket.held_since = engine, None
        self._inside.add(ticket)
        return engine

    def acquit(self, ticket: Ticket) -> None:
        self._quarantine.acquit(ticket)
        if (on_turn := self._quarantine.on_turn) and ticket.key in on_turn:
            on_turn.remove(ticket.key)
            self._next_turn()

    @contextlib.contextmanager
    def away(self, ticket: Ticket) -> Iterator[None]:
        self._away.add(ticket)
        try:
            yield
        finally:
            self._away.discard(ticket)

    def _here(self) -> Set[Hashable]:
        if not self._away:
            return self._tickets.keys()
        return {key for key, copies in self._tickets.items() if not copies <= self._away}

    def _release(self, ticket: Ticket) -> None:
        self._inside.discard(ticket)
        if ticket.urgent or not (self._inside and self.is_open):
            self._emptied.notify()

    def _draining_engine(self) -> EngineProcess | None:
        engine = self._last_engine
        lives = engine is not None and not engine.fault.done()
        return engine if lives and not self.is_open and self._inside else None

    def _next_turn(self) -> None:
        """Wakes only the requests whose turn it is, since thousands may be waiting."""
        if self._turn_timer:
            self._turn_timer.cancel()
        if not self.is_open or self._quarantine.on_turn is None:
            return
        self._quarantine.advance(self._here())
        self._wake(self._quarantine.on_turn or self._tickets)
        left = self._quarantine.turn_ends - time.monotonic()
        self._turn_timer = asyncio.get_running_loop().call_later(left, self._next_turn)

    async def _wait_until_open(self, ticket: Ticket) -> None:
        now, seconds = time.monotonic(), self.hold_timeout
        ticket.held_since = ticket.held_since or now
        try:
            async with asyncio.timeout(ticket.held_since + seconds - now):
                while not self.is_open:
                    if self._retired:
                        raise Moved
                    if self._refusal:
                        raise Unavailable(*self._refusal)
                    await ticket.wait()
            ticket.held_since = None
        except TimeoutError:
            raise Unavailable(
                "hold_timeout",
                f"The model '{self.name}' is restarting, and was not back within its "
                f"hold_timeout of {seconds:g} s. Try again.",
                5,
            ) from None

    def _change(self, engine: EngineProcess | None, refusal: tuple[str, str, int] | None) -> None:
        if not self._shut:
            self._engine, self._refusal = engine, refusal
            self._wake(self._tickets)

    def _wake(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            for ticket in self._tickets.get(key, ()):
                ticket.wake()
