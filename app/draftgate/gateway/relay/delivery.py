"""The client's side of a request: sending it the answer, however slowly it reads."""

import asyncio
import time
from collections.abc import Callable

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from draftgate.gateway.buffers import Holding
from draftgate.gateway.errors import ApiError
from draftgate.waiting import first_of

CLIENT_LEFT = 499
PIECE = 2**18
"""More than this is passed on in pieces, since a transport buffers whatever it is given."""
# What piles up, between the engine's socket and the client's, for a stream that is not read.
_LAGGING = 2**20
# Any write waits in the transport for a moment. Past this, the transport pauses.
_BEHIND = 2**16
_PAUSED, _PAUSED_EVERY = b": paused\n\n", 5.0

Data = bytes | bytearray


class Delivery:
    def __init__(
        self,
        receive: Receive,
        send: Send,
        client_timeout: float,
        holding: Holding,
        unsent: Callable[[], int],
    ) -> None:
        self.status = 500
        self.has_begun = False
        self.holding, self.unsent = holding, unsent
        self.backlog: bytearray | None = None
        """The rest of a stream that is not being read, once the engine cannot wait for that."""
        self._receive, self._send, self._client_timeout = receive, send, client_timeout
        self._blocked_since: float | None = None
        self._pause: asyncio.Task[None] | None = None

    async def answer(self, scope: Scope, response: Response) -> None:
        self.status = response.status_code
        await response(scope, self._receive, self._send)

    async def begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.status, self.has_begun = status, True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def pass_on(self, data: bytes) -> None:
        """It returns only once the client has caught up. If it is cancelled, nothing was sent."""
        if self._pause:
            self.end_pause()
        if self.backlog is not None:
            self._hold(_LAGGING + len(self.backlog) + len(data))
            self.backlog += data
            return
        self._blocked_since = time.monotonic()
        try:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        finally:
            self._blocked_since = None

    @property
    def lags(self) -> bool:
        return self.backlog is None and (self.unsent() > _BEHIND or self.holding.size > 0)

    async def await_reader(self, size: int, hurried: asyncio.Event) -> None:
        is_behind = self.unsent() > _BEHIND
        self._hold(max(self.holding.size, size + _LAGGING * is_behind))
        if is_behind:
            await first_of(self.pass_on(b""), hurried.wait())
        if self.unsent() > _BEHIND and hurried.is_set():
            self.backlog = bytearray()
        else:
            self.holding.resize(0)

    async def send_backlog(self) -> None:
        backlog, self.backlog = self.backlog or b"", None
        try:
            await self._send_in_pieces(backlog, len(backlog))
        except TimeoutError:
            raise ClientDisconnect from None

    def pause(self) -> None:
        """Sends comments until the next data, so that proxies keep the stream open."""
        self._pause = self._pause or asyncio.create_task(self._say_paused())

    def end_pause(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None

    async def finish(self, data: Data) -> None:
        last = max(0, len(data) - 1) // PIECE * PIECE
        self.end_pause()
        try:
            await self.send_backlog()
            await self._send_in_pieces(data, last)
            async with asyncio.timeout(self._client_timeout):
                await self._send({"type": "http.response.body", "body": bytes(data[last:])})
        except (TimeoutError, ClientDisconnect):
            self.status = CLIENT_LEFT

    async def until_gone(self) -> None:
        """Returns when the client has left, or has stopped reading."""
        waited = 0.0
        while waited < self._client_timeout:
            try:
                async with asyncio.timeout(self._client_timeout - waited):
                    if (await self._receive())["type"] == "http.disconnect":
                        return
            except TimeoutError:
                waited = time.monotonic() - (self._blocked_since or time.monotonic())

    def _hold(self, size: int) -> None:
        try:
            self.holding.resize(size)
        except ApiError:
            raise ClientDisconnect from None  # It would not read an error either.

    async def _send_in_pieces(self, data: Data, end: int) -> None:
        for start in range(0, end, PIECE):
            async with asyncio.timeout(self._client_timeout):
                await self.pass_on(bytes(data[start : start + PIECE]))

    async def _say_paused(self) -> None:
        while True:
            await self._send({"type": "http.response.body", "body": _PAUSED, "more_body": True})
            await asyncio.sleep(_PAUSED_EVERY)
