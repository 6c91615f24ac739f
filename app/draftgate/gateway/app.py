"""The FastAPI application."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from draftgate import __version__
from draftgate.capture.recorder import Recorders, follow
from draftgate.config.keys import Keys
from draftgate.gateway.api import public
from draftgate.gateway.api.admin import admin_routes
from draftgate.gateway.buffers import Buffers
from draftgate.gateway.errors import ApiError, describe
from draftgate.gateway.http.access_log import Access
from draftgate.gateway.http.auth import Guard
from draftgate.gateway.http.scope import route_path
from draftgate.gateway.relay.auxiliary import relay_for
from draftgate.gateway.relay.delivery import CLIENT_LEFT
from draftgate.gateway.relay.failover import Replicas
from draftgate.gateway.relay.routes import CLOSED, INFERENCE_PATHS, RELAYED
from draftgate.gateway.relay.tally import Tally
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.reload.reloader import Reloader


def create_app(
    fleet: Fleet, keys: Keys, recorders: Recorders, reloader: Reloader, replicas: Replicas
) -> FastAPI:
    settings = fleet.config.server
    app = FastAPI(
        title="draftgate",
        version=__version__,
        root_path=settings.root_path.rstrip("/"),
        docs_url=None,
        redoc_url=None,
    )
    requests = Tally(fleet)
    buffers = app.state.buffers = Buffers(settings.buffer_limit)
    for route in RELAYED:
        kind = relay_for(route.path)
        endpoint = kind(
            route,
            fleet,
            requests,
            keys=keys,
            recorders=recorders,
            buffers=buffers,
            replicas=replicas,
        )
        app.router.routes.append(Route(route.path, endpoint, methods=[route.method]))

    def follow_config() -> None:
        buffers.limit = fleet.config.server.buffer_limit
        changes = reloader.last.models if reloader.last else ()
        follow(recorders, fleet.config, {each.name: each.renamed_from for each in changes})

    reloader.on_change.append(follow_config)
    app.include_router(public.probe_routes(fleet))
    app.include_router(public.model_routes(fleet))
    app.include_router(public.monitoring_routes(fleet, requests, recorders, buffers, reloader))
    app.include_router(admin_routes(fleet, recorders, reloader))
    for error in (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(error, _answer_error)

    # Innermost first. A browser's preflight carries no key, so CORS answers it before the guard.
    origins = tuple(origin.rstrip("/").lower() for origin in settings.allowed_origins)
    app.add_middleware(Guard, keys=keys, fleet=fleet, allowed_origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["X-Request-Id", "Request-Id", "X-Draftgate-Drafter", "Retry-After"],
        )
    app.add_middleware(Access, settings=settings)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response(request.scope)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} is not served at this path."
        if route_path(request.scope) in CLOSED:
            message += " vLLM has it, and draftgate keeps it closed: docs/api.md says why."
        elif error.status_code == 404:
            message += f" The inference routes take POST: {', '.join(INFERENCE_PATHS)}."
        answer = ApiError(error.status_code, "unknown_route", message, headers=error.headers)
    elif isinstance(error, RequestValidationError):
        answer = ApiError(400, "invalid_request", describe(error.errors()))
    elif isinstance(error, ClientDisconnect):
        answer = ApiError(CLIENT_LEFT, "client_left", "The client left.")
    else:
        answer = ApiError(500, "internal_error", "The gateway failed. Its log has the details.")
    return answer.response(request.scope)
