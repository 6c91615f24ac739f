"""uvicorn, on a socket and with signals that are ours."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Callable, Iterator

import uvicorn
from starlette.types import ASGIApp

from draftgate.config.schema import Server
from draftgate.gateway.buffers import Buffers
from draftgate.gateway.http import listener
from draftgate.gateway.http.protocol import bounded_protocol
from draftgate.host.shortages import shortage

log = logging.getLogger(__name__)

# Kept back, so that in a shortage probes are still answered, and requests get their 503.
_SPARE_DESCRIPTORS = 8
_AT_A_TIME = 128
_PAUSE_SECONDS = 0.05


# Longer than the idle timeouts of common load balancers, so that they close first.
_KEEP_ALIVE_SECONDS = 75


class Acceptor:
    def __init__(
        self,
        sock: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._sock, self._protocol, self._tls = sock, protocol, tls
        self._loop = asyncio.get_running_loop()
        self._leaves_alone: list[int] = []
        self._connecting: set[asyncio.Task[None]] = set()
        self._paused: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        self._keep_spares()
        self._resume()

    def close(self) -> None:
        if self._paused:
            self._paused.cancel()
        self._loop.remove_reader(self._sock.fileno())
        self._sock.close()
        for task in self._connecting:
            task.cancel()
        while self._leaves_alone:
            os.close(self._leaves_alone.pop())

    def _resume(self) -> None:
        self._loop.add_reader(self._sock.fileno(), self._accept)

    def _pause(self) -> None:
        """Clients wait in the kernel's backlog meanwhile."""
        self._loop.remove_reader(self._sock.fileno())
        self._paused = self._loop.call_later(_PAUSE_SECONDS, self._resume)

    def _accept(self) -> None:
        for _ in range(_AT_A_TIME):
            try:
                connection, _ = self._sock.accept()
            except BlockingIOError:
                break
            except ConnectionAbortedError:
                continue
            except OSError as error:
                if not shortage.note(error):
                    log.warning("A connection could not be accepted: %s", error)
                elif self._leaves_alone:
                    os.close(self._leaves_alone.pop())
                    continue
                self._pause()
                break
            task = self._loop.create_task(self._connect(connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)
        self._keep_spares()

    def _keep_spares(self) -> None:
        with contextlib.suppress(OSError):
            while len(self._leaves_alone) < _SPARE_DESCRIPTORS:
                self._leaves_alone.append(os.open(os.devnull, os.O_RDONLY))

    async def _connect(self, connection: socket.socket) -> None:
        try:
            if connection.family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)
        except OSError:  # The client has left, or its TLS handshake failed.
            connection.close()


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
