"""uvicorn's HTTP protocol, with the limits on a connection that it lacks."""

import asyncio
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from draftgate.config.schema import Server


async def hang_up(scope: Scope) -> None:
    """Drop the connection. Closing it would wait for a client that does not read."""
    scope["state"]["transport"].abort()
    await asyncio.sleep(0)  # So that uvicorn sees it, and misses no response.


def bounded_protocol(settings: Server) -> type[HttpToolsProtocol]:
    class Bounded(HttpToolsProtocol):
        _head_bytes: int | None = None
        _head_deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._await_head()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_deadline()
            super().connection_lost(exc)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._head_bytes = 0
            self.scope["state"]["transport"] = self.transport

        def on_headers_complete(self) -> None:
            self._head_bytes = None
            self._cancel_deadline()
            if len(self.headers) > settings.h11_max_header_count:
                raise ValueError("too many headers")  # The parser's caller answers 400.
            super().on_headers_complete()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self._head_bytes is not None and not self.transport.is_closing():
                self._await_head()
                self._head_bytes += len(data)
                if self._head_bytes > settings.h11_max_incomplete_event_size:
                    self.send_400_response("The headers exceed h11_max_incomplete_event_size.")

        def _await_head(self) -> None:
            if not self._head_deadline:
                seconds = settings.client_timeout
                self._head_deadline = self.loop.call_later(seconds, self.transport.abort)

        def _cancel_deadline(self) -> None:
            if self._head_deadline:
                self._head_deadline.cancel()
                self._head_deadline = None

    return Bounded
