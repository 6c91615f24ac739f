"""What the gateway keeps of a stream, in memory alone, so that another engine can go on with it."""

import re

from draftgate.gateway.buffers import Holding
from draftgate.gateway.errors import ApiError
from draftgate.messages.continuation import LAST_NOTE, NOTE, RESUME_HEADER, Position, Resumption

_NOTES = re.compile(rb"^%s(.*\n)" % NOTE, re.MULTILINE)
_LATER_NOTE, _END = b"\n" + NOTE, LAST_NOTE.removeprefix(NOTE)
_RESERVED_AT_ONCE = 2**12
_COUNTED_AT_ONCE = 2**11
"""Bytes of events. One at a time, they would cost a stream as much as its notes do."""


def split(data: bytes) -> tuple[bytes, bytes]:
    """Whole events without their notes, and those. No generated text can begin a line."""
    if data.startswith(NOTE):
        end = data.index(b"\n") + 1
        if data.find(_LATER_NOTE) < 0:  # Quicker than `in`.
            return data[end:], data[len(NOTE) : end]
    elif _LATER_NOTE not in data:
        return data, b""
    return _NOTES.sub(b"", data), b"".join(_NOTES.findall(data))


class Continuation:
    def __init__(self, holding: Holding) -> None:
        self._position, self._uncounted = Position(), bytearray()
        self._holding = holding
        self._notes: bytearray | None = bytearray()
        """None once the stream cannot be continued."""

    @property
    def is_possible(self) -> bool:
        return bool(self._notes)

    @property
    def position(self) -> Position:
        self._count()
        return self._position

    def take_over(self, notes: bytes, position: Position) -> None:
        """From the replica that began the stream."""
        self._notes, self._position = bytearray(notes), position
        self._holding.resize(len(notes))

    def passed_on(self, events: bytes, notes: bytes) -> None:
        """Call it once the client is sure to get those events."""
        if (kept := self._notes) is None:
            return
        kept += notes
        # Without a note on its first event, later ones are of no use.
        if not kept or notes.endswith(_END):
            self._give_up()
            return
        self._uncounted += events
        if len(self._uncounted) > _COUNTED_AT_ONCE:
            self._count()
        if len(kept) + _COUNTED_AT_ONCE > self._holding.size:
            self._reserve(len(kept) + _RESERVED_AT_ONCE)

    def request(self) -> tuple[bytes, tuple[str, str]]:
        """What goes before the body, and the header that says so."""
        notes = bytes(self._notes or b"")
        return notes, (RESUME_HEADER.decode(), str(Resumption(len(notes), self.position)))

    def _count(self) -> None:
        self._position.advance(bytes(self._uncounted))
        self._uncounted.clear()

    def _reserve(self, size: int) -> None:
        """Notes are worth less than requests, so they leave those half of the room."""
        try:
            if self._holding.is_half_full:
                self._give_up()
            else:
                self._holding.resize(size)
        except ApiError:
            self._give_up()

    def _give_up(self) -> None:
        self._notes = None
        self._holding.resize(0)
