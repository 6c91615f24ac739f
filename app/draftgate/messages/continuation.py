"""How a stream goes on in another engine: what an engine notes, and what it is later given.

An engine puts its **notes** on a stream before the events that they explain, as SSE comments. The
gateway takes them out, and keeps them unread. To continue, it sends them before the first body,
and says how far the client has got.
"""

import re
import zlib
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope

ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
NOTE = b":draftgate "
"""Begins a line of notes."""
LAST_NOTE = NOTE + b"end\n"
"""From here on the stream cannot be continued."""
RESUME_HEADER = b"x-draftgate-resume"
"""The size of the notes in bytes, and a `Position`."""

_COMMENTS = re.compile(rb"^:.*\n\n?", re.MULTILINE)
# They differ between engines, or with timing.
_INCIDENTAL = re.compile(rb',"system_fingerprint":"[^"]*"|"usage":\{.*')


@dataclass(slots=True)
class Position:
    """How far a stream has come. An engine that replays it must arrive at the same."""

    events: int = 0
    checksum: int = 0

    def advance(self, events: bytes) -> None:
        """Takes whole events."""
        if events.startswith(b":") or b"\n:" in events:
            events = _COMMENTS.sub(b"", events)
        if b'fingerprint":"' in events or b'"usage":{' in events:
            events = _INCIDENTAL.sub(b"", events)
        self.events += events.count(b"\n\n")
        self.checksum = zlib.crc32(events, self.checksum)


@dataclass(frozen=True)
class Resumption:
    size: int
    position: Position

    def __str__(self) -> str:
        return f"{self.size} {self.position.events} {self.position.checksum}"

    @classmethod
    def of(cls, scope: Scope) -> "Resumption | None":
        """Raises ValueError."""
        given = next((value for name, value in scope["headers"] if name == RESUME_HEADER), None)
        if given is None:
            return None
        size, events, checksum = map(int, given.split())
        if min(size, events, checksum) < 0:
            raise ValueError("a count is negative")
        return cls(size, Position(events, checksum))

    async def read_notes(self, scope: Scope, receive: Receive) -> tuple[bytes, Receive]:
        """Leaves `scope`, and the `receive` that it gives, as those of the body alone."""
        data, rest = bytearray(), {"type": "http.request", "more_body": True}
        while len(data) < self.size and rest.get("more_body"):
            if (rest := dict(await receive()))["type"] == "http.disconnect":
                raise ClientDisconnect
            data += rest.get("body", b"")  # type: ignore[arg-type]
        first: list[Message] = [rest | {"body": bytes(data[self.size :])}]
        scope["headers"] = [
            (name, b"%d" % max(0, int(value) - self.size) if name == b"content-length" else value)
            for name, value in scope["headers"]
        ]

        async def receive_body() -> Message:
            return first.pop() if first else await receive()

        return bytes(data[: self.size]), receive_body
