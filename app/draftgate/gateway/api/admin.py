"""The admin routes."""

import asyncio
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from draftgate.capture.recorder import Recorders
from draftgate.gateway.api import revisions, views
from draftgate.gateway.api.figures import model_view
from draftgate.gateway.api.public import SCRAPE_PATIENCE
from draftgate.gateway.body.read import read_json
from draftgate.gateway.buffers import Holding
from draftgate.gateway.errors import ApiError, describe
from draftgate.gateway.http.caller import caller_of
from draftgate.gateway.relay.routing import find_model
from draftgate.supervisor import changes
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.reload.reloader import ReloadDenied, Reloader
from draftgate.supervisor.reload.report import ReloadReport

_STATUS = {"unknown_drafter": 400, "bad_pairing": 422, "bad_config": 422, "internal_error": 500}
Change = TypeVar("Change", bound=BaseModel)


def admin_routes(fleet: Fleet, recorders: Recorders, reloader: Reloader) -> APIRouter:
    router = APIRouter(prefix="/admin")

    def view(supervisor: Supervisor) -> views.ModelView:
        return model_view(
            fleet,
            supervisor,
            None if supervisor in fleet.arriving else recorders.get(supervisor.name),
        )

    @router.get("/models")
    async def list_models(request: Request) -> views.ModelsView:
        await fleet.refresh(SCRAPE_PATIENCE)
        caller = caller_of(request.scope)
        shown = (
            each for each in (*fleet.models.values(), *fleet.arriving) if caller.sees(each.name)
        )
        # A reload's errors quote the file.
        last = reloader.last if caller.sees_all else None
        return views.ModelsView(models=list(map(view, shown)), last_reload=last)

    @router.post("/reload")
    async def reload(
        request: Request, response: Response, dry_run: bool = False, wait: bool = False
    ) -> ReloadReport:
        # A mistyped dry run must not be a real one.
        if request.query_params.keys() - {"dry_run", "wait"}:
            message = "Nothing was changed: the only parameters are dry_run and wait."
            raise ApiError(400, "invalid_request", message)
        try:
            found = await (reloader.dry_run() if dry_run else reloader.reload(wait=wait))
        except ReloadDenied as denied:
            raise _refusal(denied) from None
        if found.outcome == "failed":
            raise ApiError(502, "reload_failed", str(found.error))
        response.status_code = 202 if found.outcome == "running" else 200
        return found

    @router.put("/models/{name:path}/drafter", openapi_extra=_taking(views.DrafterChange))
    async def change_drafter(
        name: str, request: Request, response: Response, wait: bool = False
    ) -> views.ModelView:
        supervisor = find_model(fleet, caller_of(request.scope), name).supervisor
        usage = 'Send {"drafter": NAME}, {"num_speculative_tokens": N or "auto"}, or both.'
        change = await _read_change(request, fleet, views.DrafterChange, usage)
        try:
            swap = await asyncio.shield(
                changes.change(fleet, supervisor, change.drafter, change.num_speculative_tokens)
            )
        except changes.ChangeDenied as denied:
            raise _refusal(denied) from None
        if swap and not wait:
            response.status_code = 202
        elif swap and (error := await swap.outcome()):
            raise ApiError(
                502, "swap_failed", f"The swap to '{swap.setup.choice.drafter}' failed: {error}"
            )
        return view(supervisor)

    @router.put("/models/{name:path}/revision", openapi_extra=_taking(views.RevisionChange))
    async def change_revision(name: str, request: Request) -> views.ModelView:
        supervisor = find_model(fleet, caller_of(request.scope), name).supervisor
        usage = 'Send {"revision": NAME}, {"pin": true or false}, or both.'
        change = await _read_change(request, fleet, views.RevisionChange, usage)
        await asyncio.shield(revisions.select(supervisor, change))
        return view(supervisor)

    return router


def _taking(kind: type[BaseModel]) -> dict[str, Any]:
    content = {"application/json": {"schema": kind.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


def _refusal(denied: changes.ChangeDenied | ReloadDenied) -> ApiError:
    headers = {"Retry-After": "5"} if denied.code == "busy" else None
    return ApiError(_STATUS.get(denied.code, 409), denied.code, denied.message, headers=headers)


async def _read_change(request: Request, fleet: Fleet, kind: type[Change], usage: str) -> Change:
    with Holding(request.app.state.buffers, "body") as holding:
        body, _ = await read_json(request.scope, request.receive, fleet.config.server, holding)
    try:
        change = kind.model_validate_json(body)
    except ValidationError as error:
        raise ApiError(400, "invalid_request", f"{describe(error.errors())}. {usage}") from None
    if not change.model_dump(exclude_none=True):
        raise ApiError(400, "invalid_request", f"Nothing to change. {usage}")
    return change
