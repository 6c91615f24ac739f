"""uvicorn's HTTP protocol, with the limits on a connection that it lacks."""

import asyncio
import http
from typing import Any

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from draftgate.config.schema import Server
from draftgate.gateway.buffers import Buffers, Holding
from draftgate.gateway.errors import ApiError, unavailable

# Past this many queued requests a connection is closed after its answers, and HTTP has the client
# send the rest again.
_PIPELINED = 64
_HEADS_SHARE, _USUAL_HEAD = 16, 2**13


async def hang_up(scope: Scope) -> None:
    """Drop the connection. Closing it would wait for a client that does not read."""
    scope["state"]["transport"].abort()
    await asyncio.sleep(0)  # So that uvicorn sees it, and misses no response.


class _Bounded(HttpToolsProtocol):
    settings: Server
    buffers: Buffers
    _head_bytes: int | None = None
    """Of the head or the trailers that are arriving."""
    _head_deadline: asyncio.TimerHandle | None = None
    _read_size = 0
    _ignoring = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._holding = Holding(self.buffers, "request's head")
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_head()
        self._hold(0)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._ignoring:
            return
        self._unset_keepalive_if_required()
        self._read_size = len(data)
        try:
            while data:
                data = self._feed(data)
            if self._head_bytes is not None:
                self._grow_head(self._head_bytes + self._read_size)
        except ApiError as error:
            self._refuse(error)
        except httptools.HttpParserError as error:
            # The parser wraps what its callbacks raise.
            if isinstance(error.__context__, ApiError):
                self._refuse(error.__context__)
            elif not self._ignoring:
                self._refuse(ApiError(400, "invalid_http", f"This is not valid HTTP: {error}."))

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= _PIPELINED:
            self._ignoring, self.cycle.keep_alive = True, False
            raise OverflowError  # The one way to stop the parser.
        super().on_message_begin()
        self._head_bytes = 0
        self.scope["state"]["transport"] = self.transport

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= (limit := self.settings.h11_max_header_count):
            message = f"More headers than h11_max_header_count ({limit}). Send fewer or raise it."
            raise ApiError(400, "too_many_headers", message)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._end_head()
        if not self._asks_upgrade():
            super().on_headers_complete()

    def on_chunk_header(self) -> None:
        # Trailers follow if this was the last chunk. What came before it was body.
        self._head_bytes = -self._read_size

    def on_body(self, body: bytes) -> None:
        self._end_head()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._end_head()
        if not self._asks_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._head_bytes is None:
            self._hold(0)
        if not self.pipeline and self.transport.get_write_buffer_size():
            self._await_head()  # A close would wait for ever for a client that does not read.
        super().on_response_complete()

    def _feed(self, data: bytes) -> bytes:
        """What must be fed again: the parser skips the body of a request for an upgrade."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version()
            if method == b"CONNECT":
                return b""
            lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _asks_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _grow_head(self, size: int) -> None:
        self._head_bytes = size
        if size > (limit := self.settings.h11_max_incomplete_event_size):
            raise ApiError(
                400,
                "headers_too_large",
                f"The headers exceed h11_max_incomplete_event_size ({limit}). "
                "Send less or raise it.",
            )
        self._hold(max(size, self._holding.size))
        self._await_head()

    def _hold(self, size: int) -> None:
        """Clients with no key must leave room for those with one."""
        buffers, more = self.buffers, size - self._holding.size
        share = max(buffers.limit // _HEADS_SHARE, self.settings.h11_max_incomplete_event_size)
        if more > 0 and size > _USUAL_HEAD and buffers.unchecked + more > share:
            message = "Unfinished headers fill their share of max_buffered_bytes. Try again."
            raise unavailable("buffers_full", message, 2)
        self._holding.resize(size)
        buffers.unchecked += more

    def _refuse(self, error: ApiError) -> None:
        self.logger.warning("Refused a request: %s", error)
        # The head may be unfinished, or there may be none yet.
        path = getattr(self, "url", b"").partition(b"?")[0].decode("latin-1")
        root = self.settings.root_path.rstrip("/")
        response = error.response({"path": path, "root_path": root, "headers": self.headers or ()})
        lines = [f"HTTP/1.1 {error.status} {http.HTTPStatus(error.status).phrase}".encode()]
        lines += [b"%s: %s" % header for header in response.raw_headers]
        self.transport.write(b"\r\n".join([*lines, b"connection: close", b"", response.body]))
        self.transport.close()

    def _await_head(self) -> None:
        if not self._head_deadline:
            seconds = self.settings.client_timeout
            self._head_deadline = self.loop.call_later(seconds, self.transport.abort)

    def _end_head(self) -> None:
        self._head_bytes = None
        if self._head_deadline:
            self._head_deadline.cancel()
            self._head_deadline = None


def bounded_protocol(settings: Server, buffers: Buffers) -> type[HttpToolsProtocol]:
    shared = {"settings": settings, "buffers": buffers}
    return type("Bounded", (_Bounded,), shared)
