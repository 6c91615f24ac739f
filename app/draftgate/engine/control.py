"""The routes that the supervisor calls. The gateway never relays them."""

from dataclasses import replace
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from draftgate.engine import vllm_api
from draftgate.engine.adapters import AdapterVersions
from draftgate.engine.length.control import LengthControl
from draftgate.engine.patches import hooks
from draftgate.engine.stats import EngineCounters
from draftgate.engine.tenants.responses import ResponseStore
from draftgate.host import installed
from draftgate.messages.launch import (
    ABILITIES_ROUTE,
    CONTROL_PREFIX,
    LENGTH_ROUTE,
    NAMES_ROUTE,
    STATS_ROUTE,
    Abilities,
    EngineStats,
    LengthChange,
    LengthState,
)
from draftgate.messages.responses import RESPONSES_ROUTE, Record
from draftgate.messages.updates import HEAD_ROUTE, HeadOrder, HeadReport
from draftgate.polling import Polled

# EngineCore answers only between steps.
_PATIENCE = 0.2


async def control_routes(
    engine: Any,
    counters: EngineCounters,
    lengths: LengthControl,
    abilities: Abilities,
    store: ResponseStore,
    adapters: AdapterVersions,
) -> FastAPI:
    can_sleep = "POST /sleep" in abilities.routes
    sleeping: Polled[bool] = Polled(lambda: engine.is_sleeping())

    async def read_length() -> LengthState:
        length, counts = await lengths.read()
        counters.settle(length.current, counts)
        return length

    router = FastAPI()
    scheduler = Polled(read_length)
    await scheduler.refresh(60)

    @router.get(STATS_ROUTE)
    async def stats() -> EngineStats:
        if not engine.errored:
            await scheduler.refresh(_PATIENCE)
        if can_sleep and not engine.errored:
            await sleeping.refresh(_PATIENCE)
        patches, failed = hooks.report()
        return EngineStats(
            vllm_version=installed.vllm_version(),
            counters=counters.settled(),
            progress=counters.progress(_busy_ranks(engine.engine_core)),
            unfinished_requests=engine.output_processor.get_num_unfinished_requests(),
            dead=engine.errored,
            length=scheduler.value or LengthState(),
            sleeping=bool(sleeping.value),
            responses_version=store.records.version,
            background_responses=len(store.making),
            tenants=counters.tenants.totals,
            adapters=adapters.digests,
            patches=patches,
            warnings=(*vllm_api.warnings(), *failed),
        )

    @router.get(ABILITIES_ROUTE)
    async def report_abilities() -> Abilities:
        return abilities

    @router.put(LENGTH_ROUTE)
    async def set_length(change: LengthChange) -> Response:
        try:
            await lengths.set(change.length)
        except ValueError as error:
            return JSONResponse({"error": {"message": str(error)}}, 409)
        await scheduler.refresh(60)
        return Response(status_code=204)

    @router.post(HEAD_ROUTE)
    async def order_head(order: HeadOrder) -> HeadReport:
        return await lengths.order_head(order)

    return router


def state_routes(models: Any, store: ResponseStore) -> APIRouter:
    """For what the gateway keeps across engines. `models` is vLLM's list of what it serves."""
    router = APIRouter()

    @router.put(NAMES_ROUTE, status_code=204)
    async def set_names(names: list[str]) -> None:
        known = models.base_model_paths  # All of vLLM's routes share this list.
        known[:] = [replace(known[0], name=name) for name in names]

    @router.get(RESPONSES_ROUTE)
    async def changed_responses(since: int, limit: int) -> Response:
        store.records.set_limit(limit)
        return Response(msgspec.msgpack.encode(store.changes(since)))

    @router.put(RESPONSES_ROUTE)
    async def restore_responses(request: Request) -> int:
        for record in msgspec.msgpack.decode(await request.body(), type=list[Record]):
            store.records.add(record)
        return store.records.version

    return router


def _busy_ranks(client: Any) -> set[int]:
    """Only a client that spreads requests over data-parallel ranks knows who has which."""
    owners = set(getattr(client, "reqs_in_flight", {}).values())
    return {int.from_bytes(identity, "little") for identity in owners}


def mount_first(app: FastAPI, control: FastAPI) -> None:
    """Ahead of the user's `--middleware`, which may turn away whatever lacks its key."""
    rest = app.middleware_stack or app.build_middleware_stack()

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        ours = scope.get("path", "").startswith(CONTROL_PREFIX)
        await (control if ours else rest)(scope, receive, send)

    app.middleware_stack = dispatch
