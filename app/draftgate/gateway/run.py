"""Running the gateway and its models. The first signal drains, the second stops at once."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from draftgate.capture.recorder import recording
from draftgate.config.keys import Keys
from draftgate.config.schema import Config
from draftgate.gateway.app import create_app
from draftgate.gateway.http import listener
from draftgate.gateway.http.server import HttpServer, announce
from draftgate.gateway.relay.failover import Replicas
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.reload.reloader import Reader, Reloader
from draftgate.waiting import first_of

log = logging.getLogger(__name__)


class Stoppable(Protocol):
    config: Config

    async def drain(self) -> None: ...
    async def stop(self) -> None: ...
    def kill(self) -> None: ...


class Stopper:
    def __init__(self, engines: Stoppable, server: HttpServer, fleet: Fleet | None = None) -> None:
        """With a `fleet`, its requests may be handed on when the time is up."""
        self._engines, self._server, self._fleet = engines, server, fleet
        self._first, self._second = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._received)

    async def run(self, sock: socket.socket, work: Coroutine[Any, Any, None]) -> None:
        http = asyncio.create_task(self._server.serve_on(sock))
        tasks = [asyncio.create_task(job) for job in (work, self._drain(), self._at_once())]
        try:
            done, _ = await asyncio.wait([http, *tasks], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            if self._fleet and self._first.is_set() and self._fleet.config.server.failover_url:
                await first_of(self._hand_over(self._fleet), self._second.wait())
            await self._engines.stop()
            self._server.should_exit = True
            await http

    def _received(self) -> None:
        if self._first.is_set():
            self._second.set()
            self._engines.kill()
        self._first.set()

    async def _drain(self) -> None:
        await self._first.wait()
        seconds = self._engines.config.server.shutdown_timeout
        log.info("Stopping: requests in flight get %g s. A second signal stops at once", seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._engines.drain()
                await self._server.delivered()

    async def _hand_over(self, fleet: Fleet) -> None:
        """The clients' connections end here, so the gateway outlives its engines for them."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(fleet.config.server.failover_timeout):
                await fleet.hand_over()
                await fleet.finished()
                await self._server.delivered()

    async def _at_once(self) -> None:
        await self._second.wait()


async def serve(
    fleet: Fleet, keys: Keys, on_started: Callable[[str], None], read: Reader | None
) -> None:
    """`on_started` gets the server's URL once every model has started or been given up.

    `read` gives the config and the keys anew, for a reload.
    """
    settings, reloader = fleet.config.server, Reloader(fleet, keys, read)

    async def run_models(url: str) -> None:
        reloader.keys.warn_of_keyless()
        following = asyncio.create_task(reloader.keys.follow_files())
        try:
            await fleet.run(lambda: on_started(url))
        finally:
            following.cancel()
            reloader.cancel()

    with recording(fleet.config) as recorders:
        replicas = Replicas(keys.peer)
        app = create_app(fleet, keys, recorders, reloader, replicas)
        server = HttpServer(app, settings, app.state.buffers)
        # By default, looking for cycles takes a tenth of the gateway's time, and finds few.
        gc.freeze()
        gc.set_threshold(10_000)
        with listener.listen(settings) as sock:
            stopper = Stopper(fleet, server, fleet)
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.on_signal)
            _announce(sock, url := listener.url(sock, settings), keys)
            async with contextlib.aclosing(replicas):
                await stopper.run(sock, run_models(url))
    log.info("Stopped")


def _announce(sock: socket.socket, url: str, keys: Keys) -> None:
    announce(sock, url)
    if not (keys.api.is_required or listener.is_local(sock)):
        log.warning(
            "Listening beyond loopback with no API key: anyone who can reach this port can "
            "use the models. Set DRAFTGATE_API_KEY"
        )
