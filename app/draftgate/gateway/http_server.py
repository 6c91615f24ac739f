"""uvicorn, on a socket and with signals that are ours."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from draftgate.config.schema import Server
from draftgate.gateway import listener
from draftgate.gateway.acceptor import Acceptor
from draftgate.gateway.buffers import Buffers
from draftgate.gateway.protocol import bounded_protocol

log = logging.getLogger(__name__)

# Longer than the idle timeouts of common load balancers, so that they close first.
_KEEP_ALIVE_SECONDS = 75


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Server, buffers: Buffers) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level=settings.uvicorn_log_level,
            access_log=False,
            server_header=False,
            lifespan="off",
            http=bounded_protocol(settings, buffers),
            ws="none",
            backlog=listener.BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = listener.tls_context(settings)
        super().__init__(config)
        self._settings = settings

    async def serve_on(self, sock: socket.socket) -> None:
        tls, refreshing = self.config.ssl, None
        if tls and self._settings.enable_ssl_refresh:
            refreshing = asyncio.create_task(listener.refresh_tls(tls, self._settings))
        try:
            await self.serve([sock])
        finally:
            if refreshing:
                refreshing.cancel()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Ours instead: uvicorn would close the port at once, and probes need it while we drain."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._acceptors = [Acceptor(s, self._protocol, self.config.ssl) for s in sockets or ()]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for acceptor in self._acceptors:
            acceptor.close()
        await super().shutdown([])

    def _protocol(self) -> asyncio.Protocol:
        return self.config.http_protocol_class(  # type: ignore[call-arg]
            config=self.config, server_state=self.server_state, app_state=self.lifespan.state
        )

    async def delivered(self) -> None:
        """Until slow readers have taken what is buffered for them."""
        connections = self.server_state.connections
        while any(connection.transport.get_write_buffer_size() for connection in connections):
            await asyncio.sleep(0.05)


def announce(sock: socket.socket, url: str) -> None:
    if sock.family == socket.AF_UNIX:
        log.info("Listening on the socket %s", sock.getsockname())
    elif listener.is_local(sock):
        log.info("Listening on %s", url)
    else:
        log.info("Listening on %s (bound to %s)", url, sock.getsockname()[0])
