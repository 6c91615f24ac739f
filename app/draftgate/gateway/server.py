"""Running the gateway and its models."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable

from draftgate.config.keys import Keys
from draftgate.gateway import listener
from draftgate.gateway.app import create_app
from draftgate.gateway.capture import recording
from draftgate.gateway.http_server import HttpServer, announce
from draftgate.gateway.reloading import Reader, Reloader
from draftgate.gateway.stopping import Stopper
from draftgate.supervisor.fleet import Fleet

log = logging.getLogger(__name__)


async def serve(
    fleet: Fleet, keys: Keys, on_started: Callable[[str], None], read: Reader | None = None
) -> None:
    """`on_started` gets the server's URL once every model has started or been given up.

    `read` gives the config and the keys anew, for a reload.
    """
    settings, reloader = fleet.config.server, Reloader(fleet, keys, read)

    async def run_models(url: str) -> None:
        try:
            await fleet.run(lambda: on_started(url))
        finally:
            reloader.cancel()

    with recording(fleet.config) as recorders:
        app = create_app(fleet, keys, recorders, reloader)
        server = HttpServer(app, settings, app.state.buffers)
        with listener.listen(settings) as sock:
            stopper = Stopper(fleet, server)
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.on_signal)
            _announce(sock, url := listener.url(sock, settings), keys)
            await stopper.run(sock, run_models(url))
    log.info("Stopped")


def _announce(sock: socket.socket, url: str, keys: Keys) -> None:
    announce(sock, url)
    if not (keys.api or listener.is_local(sock)):
        log.warning(
            "Listening beyond loopback with no API key: anyone who can reach this port can "
            "use the models. Set DRAFTGATE_API_KEY"
        )
