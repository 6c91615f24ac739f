"""Running the gateway and its models until a signal or a fatal failure."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn

from draftgate.config.keys import Keys
from draftgate.gateway import listener
from draftgate.gateway.acceptor import Acceptor
from draftgate.gateway.app import create_app
from draftgate.gateway.capture import Recorders, recording
from draftgate.gateway.protocol import bounded_protocol
from draftgate.gateway.reloading import Reader, Reloader
from draftgate.supervisor.fleet import Fleet

log = logging.getLogger(__name__)

# Longer than the idle timeouts of common load balancers, so that they close first.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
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


async def serve(
    fleet: Fleet, keys: Keys, on_started: Callable[[str], None], read: Reader | None = None
) -> None:
    """`on_started` gets the server's URL once every model has started or been given up.

    `read` gives the config and the keys anew, for a reload.
    """
    with recording(fleet.config) as recorders:
        await _serve(fleet, keys, recorders, on_started, Reloader(fleet, keys, read))
    log.info("Stopped")


async def _serve(
    fleet: Fleet,
    keys: Keys,
    recorders: Recorders,
    on_started: Callable[[str], None],
    reloader: Reloader,
) -> None:
    settings = fleet.config.server
    tls = listener.tls_context(settings)
    app = create_app(fleet, keys, recorders, reloader)
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level=settings.uvicorn_log_level,
        access_log=False,
        server_header=False,
        lifespan="off",
        http=bounded_protocol(settings, app.state.buffers),
        ws="none",
        backlog=listener.BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    with listener.listen(settings) as sock:
        url = listener.url(sock, settings)
        signals = _Signals(fleet)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.on_signal)
        _announce(sock, url, keys)
        http = asyncio.create_task(server.serve([sock]))
        tasks = [asyncio.create_task(fleet.run(lambda: on_started(url)))]
        if tls and settings.enable_ssl_refresh:
            tasks.append(asyncio.create_task(listener.refresh_tls(tls, settings)))
        tasks.append(asyncio.create_task(signals.drain_when_asked(server)))
        tasks.append(asyncio.create_task(signals.at_once()))
        try:
            done, _ = await asyncio.wait([http, *tasks], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            reloader.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await fleet.stop()
            server.should_exit = True
            await http


def _announce(sock: socket.socket, url: str, keys: Keys) -> None:
    if sock.family == socket.AF_UNIX:
        log.info("Listening on the socket %s", sock.getsockname())
    elif listener.is_local(sock):
        log.info("Listening on %s", url)
    else:
        log.info("Listening on %s (bound to %s)", url, sock.getsockname()[0])
        if not keys.api:
            log.warning(
                "Listening beyond loopback with no API key: anyone who can reach this port can "
                "use the models. Set DRAFTGATE_API_KEY"
            )


class _Signals:
    """The first signal drains. The second stops at once."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._first, self._second = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._received)

    def _received(self) -> None:
        if self._first.is_set():
            self._second.set()
            self._fleet.kill()
        self._first.set()

    async def drain_when_asked(self, server: _Server) -> None:
        await self._first.wait()
        seconds = self._fleet.config.server.shutdown_timeout
        log.info("Stopping: requests in flight get %g s. A second signal stops at once", seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._fleet.drain()
                await server.delivered()

    async def at_once(self) -> None:
        await self._second.wait()
