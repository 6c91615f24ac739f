"""Running a node that follows: it answers probes, and takes no requests."""

import asyncio
import logging
import signal
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import request_response
from starlette.types import Scope

from draftgate.config.schema import Config
from draftgate.errors import DraftgateError
from draftgate.gateway.buffers import Buffers
from draftgate.gateway.errors import ApiError, unavailable
from draftgate.gateway.http import listener
from draftgate.gateway.http.scope import route_path
from draftgate.gateway.http.server import HttpServer, announce
from draftgate.gateway.run import Stopper
from draftgate.supervisor.nodes.follower import Follower

log = logging.getLogger(__name__)


async def follow(follower: Follower, read: Callable[[], Config]) -> None:
    """`read` gives the config anew, on SIGHUP."""
    settings, reloads = follower.config.server, set[asyncio.Task[None]]()

    async def answer(request: Request) -> Response:
        return _answer(follower, {**request.scope, "root_path": settings.root_path.rstrip("/")})

    def on_signal() -> None:
        reloads.add(task := asyncio.create_task(_reload(follower, read)))
        task.add_done_callback(reloads.discard)

    server = HttpServer(request_response(answer), settings, Buffers(settings.buffer_limit))
    with listener.listen(settings) as sock:
        stopper = Stopper(follower, server)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_signal)
        announce(sock, listener.url(sock, settings))
        await stopper.run(sock, follower.run())
    log.info("Stopped")


def _answer(follower: Follower, scope: Scope) -> Response:
    if (path := route_path(scope)) == "/live":
        return JSONResponse({"status": "live"})
    if path == "/health":
        if follower.is_serving:
            return JSONResponse({"status": "started"})
        return unavailable("model_loading", "The nodes are not serving now.", 5).response(scope)
    message = (
        f"This is node {follower.nodes.node_rank}, which serves /live and /health only. "
        "Send requests to node 0."
    )
    return ApiError(503, "follower_node", message).response(scope)


async def _reload(follower: Follower, read: Callable[[], Config]) -> None:
    try:
        await follower.adopt(await asyncio.to_thread(read))
    except DraftgateError as error:
        log.error("Reload failed. Nothing was changed: %s", error)
    else:
        log.info("Reload done. It takes effect when node 0 is reloaded")
