"""The routes that the gateway answers by itself: probes, metrics, models, the status page."""

import asyncio
import time
from importlib import resources
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse, Response
from fastapi.routing import APIRoute
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from draftgate import __version__
from draftgate.capture.recorder import Recorders
from draftgate.gateway.api.masking import masked
from draftgate.gateway.api.metrics import Series, TenantSeries, merge
from draftgate.gateway.buffers import Buffers
from draftgate.gateway.errors import unavailable
from draftgate.gateway.http.auth import key_needed
from draftgate.gateway.http.caller import Caller, caller_of
from draftgate.gateway.relay.routing import find_model, lost_adapter, on_offer
from draftgate.gateway.relay.tally import Tally
from draftgate.host import installed
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.reload.reloader import Reloader

# How long a scrape waits for an engine, and how long a silent engine's last page stands in.
SCRAPE_PATIENCE = 0.5
_STALE_AFTER = 30
_PAGE_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)


def probe_routes(fleet: Fleet) -> APIRouter:
    router = APIRouter()

    @router.get("/live")
    async def live() -> dict[str, str]:
        return {"status": "live"}

    @router.get("/health")
    async def health() -> dict[str, str]:
        if not fleet.started:
            raise unavailable("model_loading", "The models are still loading.", 5)
        return {"status": "started"}

    @router.get("/ready")
    @router.get("/health_generate")
    @router.get("/ping")
    @router.post("/ping")
    async def ready(request: Request, model: str | None = None) -> dict[str, str]:
        if (caller := caller_of(request.scope)).is_stranger and model:
            raise key_needed("API")
        asked = [find_model(fleet, caller, model).supervisor] if model else fleet.models.values()
        if fleet.draining:
            raise unavailable("shutting_down", "The server is shutting down.", 5)
        if not model:
            await health()
            # Or a rollout would replace replicas that serve that model with this one.
            if not all(supervisor.status.has_served for supervisor in asked):
                raise unavailable("not_ready", "A model has never started. The log says why.", 60)
        if not any(supervisor.gate.is_open for supervisor in asked):
            raise unavailable("not_ready", "No model that was asked about can serve now.", 5)
        return {"status": "ready"}

    @router.get("/version")
    async def version() -> dict[str, str]:
        # Clients written for vLLM read its version from `version`.
        return {"version": installed.vllm_version(), "draftgate": __version__}

    return _with_head(router)


def model_routes(fleet: Fleet) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    def card(caller: Caller, name: str) -> dict[str, Any]:
        if (found := find_model(fleet, caller, name)).is_lost:
            raise lost_adapter(found)
        cards = found.supervisor.kept.adapters.cards
        own: dict[str, Any] = {"id": name, "object": "model", "created": created}
        if found.is_adapter:
            return {
                "owned_by": "vllm",
                **cards.get(name, {}),
                **own,
                "parent": found.supervisor.name,
            }
        return {"owned_by": "vllm", **next(iter(cards.values()), {}), **own}

    @router.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        caller = caller_of(request.scope)
        return {"object": "list", "data": [card(caller, name) for name in on_offer(fleet, caller)]}

    @router.get("/v1/models/{name:path}")
    async def show_model(request: Request, name: str) -> dict[str, Any]:
        return card(caller_of(request.scope), name) if name else await list_models(request)

    return router


def monitoring_routes(
    fleet: Fleet,
    requests: Tally,
    recorders: Recorders,
    buffers: Buffers,
    reloader: Reloader,
) -> APIRouter:
    router = APIRouter()
    registry = CollectorRegistry()
    registry.register(Series(fleet, requests, recorders, buffers, reloader))
    by_tenant = CollectorRegistry()
    by_tenant.register(TenantSeries(fleet, requests))
    ProcessCollector(registry=registry)
    page = resources.files(__package__).joinpath("status.html").read_bytes()

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        engines = {name: each.status.engine for name, each in fleet.models.items()}
        polled = {(name, e.name): e.client.metrics for name, e in engines.items() if e}
        await asyncio.gather(
            fleet.refresh(SCRAPE_PATIENCE),
            *(source.refresh(SCRAPE_PATIENCE) for source in polled.values()),
        )
        oldest = time.monotonic() - _STALE_AFTER
        pages = {names: p.value for names, p in polled.items() if p.value and p.as_of > oldest}
        body = generate_latest(registry).decode() + merge(pages)
        if (caller := caller_of(request.scope)).is_admin:
            body += generate_latest(by_tenant).decode()
        elif not caller.sees_all:
            body = await asyncio.to_thread(masked, body, caller, fleet.config.models)
        return Response(body, media_type="text/plain; version=0.0.4; charset=utf-8")

    @router.get("/", response_class=HTMLResponse)
    async def status_page() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return _with_head(router)


def _with_head(router: APIRouter) -> APIRouter:
    """Load balancers and uptime monitors ask with HEAD, which FastAPI does not add to a GET."""
    for route in list(router.routes):
        if isinstance(route, APIRoute) and route.methods == {"GET"}:
            router.head(route.path, include_in_schema=False)(route.endpoint)
    return router
