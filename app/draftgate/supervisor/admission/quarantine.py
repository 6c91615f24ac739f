"""Follows a model's requests through failures, to keep out the one that kills the engine."""

import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Set

from draftgate.supervisor.admission.suspects import Suspects
from draftgate.supervisor.admission.ticket import Ticket
from draftgate.supervisor.engine.process import EngineProcess

# A request may do its harm after its client has left.
_LINGER_SECONDS = 10
# Ends the tries of a request that no round can convict.
_MOST_FAILURES = 8
# Ends a stream that makes some headway in each engine, and yet is there whenever one fails.
_MOST_LOSSES, _LOSS_MEMORY = 16, 3600
# Beyond these, it may be the request itself that fills the disk or takes the descriptors.
_EXCUSED_BY_THE_HOST = 3


class Quarantined(Exception):
    """The request, or a copy of it, has been found to kill the engine."""

    def __init__(self, seconds: float, tried: bool) -> None:
        self.seconds, self.tried = seconds, tried


class Quarantine:
    def __init__(self, seconds: float, most_requests: int, asleep: Callable[[], bool]) -> None:
        self._suspects, self._asleep = Suspects(seconds), asleep
        self._engine: EngineProcess | None = None
        self._entered: dict[Ticket, float] = {}
        self._abandoned: deque[tuple[Hashable, float]] = deque(maxlen=most_requests)
        self._failure_is_noted = False
        self._round = self._suspects.next_round(())
        self.turn_ends = 0.0

    def set_seconds(self, seconds: float) -> None:
        self._suspects.quarantine = seconds

    def watch(self, engine: EngineProcess, waiting: Collection[Hashable]) -> None:
        """In an engine that replaces another, the suspects among `waiting` take turns first."""
        if (last := self._engine) and engine is not last:
            now = time.monotonic()
            self._suspects.resume(now, same_drafter=engine.drafter == last.drafter)
            self._round = self._suspects.next_round(waiting)
            self.turn_ends = now + self._round.turn
            self._abandoned.clear()
        self._engine, self._failure_is_noted = engine, False

    @property
    def on_turn(self) -> set[Hashable] | None:
        """The only requests that may enter now. None if all may."""
        return self._round.groups[0] if self._round.groups else None

    def advance(self, waiting: Set[Hashable]) -> None:
        """Ends each turn whose requests have gone, or whose time is up."""
        now, groups = time.monotonic(), self._round.groups
        while groups:
            present = not waiting.isdisjoint(groups[0])
            if present and now < self.turn_ends:
                return
            if not self._round.clears:
                del groups[: None if now >= self.turn_ends else 1]
                continue
            for key in groups.pop(0):
                if present:
                    self._suspects.clear(key)
            self.turn_ends = now + self._round.turn

    def require_innocent(self, ticket: Ticket, *, tried: bool) -> None:
        self._note_failure()
        seconds = self._suspects.refused_for(ticket.key, time.monotonic())
        recent = sum(time.monotonic() - lost < _LOSS_MEMORY for lost in ticket.losses)
        if (
            seconds
            or ticket.convicted
            or ticket.failures >= _MOST_FAILURES
            or recent >= _MOST_LOSSES
        ):
            raise Quarantined(seconds, tried)

    def acquit(self, ticket: Ticket) -> None:
        """For a stream that has got past the place where an engine last failed."""
        self._note_failure()
        if ticket in self._entered:
            ticket.failures = 0
            self._suspects.clear(ticket.key)

    def enter(self, ticket: Ticket) -> None:
        self._entered[ticket] = time.monotonic()

    def step_out(self, ticket: Ticket) -> None:
        """For one that waits again, or goes elsewhere, and so is not in a later failure."""
        self._note_failure()
        self._entered.pop(ticket, None)

    def leave(self, ticket: Ticket) -> None:
        if not ticket.answered:
            self._note_failure()
        was_inside = self._entered.pop(ticket, None) is not None
        if ticket.answered:
            self._suspects.clear(ticket.key)
        elif was_inside:
            self._abandoned.append((ticket.key, time.monotonic()))

    def failure_series(self) -> int | None:
        """The same as for the failure before, if one request could explain both."""
        self._note_failure()
        return self._suspects.series if self._suspects.has_suspect else None

    def lift(self) -> None:
        self._suspects.resume(time.monotonic(), same_drafter=False)

    def _note_failure(self) -> None:
        """Once, by whoever comes first: a request may see a failure before the supervisor does."""
        if self._failure_is_noted or not (self._engine and self._engine.fault.done()):
            return
        self._failure_is_noted = True
        if self._asleep():  # Then no request was being worked on.
            self._entered.clear()
            self._abandoned.clear()
        recurs = any(ticket.failures >= _EXCUSED_BY_THE_HOST for ticket in self._entered)
        is_excused = self._engine.fault.result().by_host and not recurs
        culprit = None if is_excused else self._find_culprit()
        for ticket in self._entered:
            ticket.convicted, ticket.failures = ticket.key == culprit, ticket.failures + 1
            ticket.losses.append(time.monotonic())
        self._entered.clear()

    def _find_culprit(self) -> Hashable | None:
        now = time.monotonic()
        held = {key: left for key, left in self._abandoned if now - left < _LINGER_SECONDS}
        held |= {ticket.key: entered for ticket, entered in self._entered.items()}
        # A copy that its client sent anew was not there for a round. One that has its turn is
        # among the cleared alone.
        exposed = {ticket.key for ticket in self._entered if not ticket.failures}
        exposed |= self.on_turn if self.on_turn and self._round.clears else set()
        return self._suspects.failed(held, now, exposed)
