"""The relayed routes that run no model: stored responses, information and control."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope

from draftgate.gateway.body.read import read_bytes, read_json
from draftgate.gateway.buffers import Holding
from draftgate.gateway.errors import ApiError
from draftgate.gateway.http.caller import caller_of
from draftgate.gateway.relay import routes, routing
from draftgate.gateway.relay.exchange import Call, Exchange
from draftgate.gateway.relay.inference import Relay, note_responses
from draftgate.gateway.relay.routes import SLEEP_PATHS, RouteClass
from draftgate.messages.launch import LOAD_ADAPTER, UNLOAD_ADAPTER
from draftgate.supervisor.admission.gate import Moved
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.kept.adapters import Load
from draftgate.supervisor.model import Supervisor


class AuxiliaryRelay(Relay):
    async def _relay(
        self, scope: Scope, receive: Receive, exchange: Exchange, holding: Holding
    ) -> None:
        target = self._target(scope)
        body = await read_bytes(scope, receive, self._fleet.config.server, holding)
        while True:
            supervisor = self._find(scope)
            scope["state"]["model"] = supervisor.name
            call = self._call(target, supervisor, self._afterwards(supervisor, target))
            with contextlib.suppress(Moved):
                return await exchange.run(supervisor.gate, body, self._headers(scope), call)

    def _call(
        self,
        target: str,
        supervisor: Supervisor,
        succeeded: Callable[[EngineProcess], Awaitable[None]] | None,
    ) -> Call:
        async def prepare(engine: EngineProcess) -> None:
            routes.require(engine, self._rule, supervisor.name)

        # Cut short, a control call might take effect unseen.
        controls = self._rule.kind is RouteClass.CONTROL
        return Call(
            self._rule.method, target, prepare, succeeded, outlives_client=controls, urgent=controls
        )

    def _target(self, scope: Scope) -> str:
        parts = {name: quote(value, safe="") for name, value in scope["path_params"].items()}
        query = parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True)
        query = [(name, value) for name, value in query if name != "model"]
        if self._route == "/sleep" and dict(query).get("level", "1") not in ("0", "1"):
            message = (
                "Use level 0 or 1. Level 2 discards the weights, and nothing here would load them "
                "again, so the model would wake up writing nonsense."
            )
            raise ApiError(400, "invalid_request", message, param="level")
        path = (self._rule.engine_path or self._route).format(**parts)
        return path + f"?{urlencode(query)}" * bool(query)

    def _find(self, scope: Scope) -> Supervisor:
        fleet, route, asked = self._fleet, self._rule, routing.asked_model(scope)
        caller = caller_of(scope)
        if not asked and route.kind is RouteClass.STORED:
            return routing.find_holder(fleet, caller, scope["path_params"]["response_id"])
        if not asked and route.kind is RouteClass.PAGE:
            engines = {
                name: each.status.engine for name, each in fleet.models.items() if caller.sees(name)
            }
            having = (name for name, e in engines.items() if e and routes.has(e, route))
            asked = next(having, next(iter(engines), None))
        return routing.find_model(fleet, caller, asked, "?model=").supervisor

    def _afterwards(
        self, supervisor: Supervisor, target: str
    ) -> Callable[[EngineProcess], Awaitable[None]] | None:
        if self._route in SLEEP_PATHS:
            return lambda engine: supervisor.kept.sleep.note(target, engine.client)
        return partial(note_responses, supervisor) if self._rule.kind is RouteClass.STORED else None


class AdapterRelay(AuxiliaryRelay):
    async def _relay(
        self, scope: Scope, receive: Receive, exchange: Exchange, holding: Holding
    ) -> None:
        body, _ = await read_json(scope, receive, self._fleet.config.server, holding)
        request, loads = json.loads(body), self._route == LOAD_ADAPTER
        name = str(request.get("lora_name", ""))
        while True:
            supervisor = self._owner(name, scope)
            scope["state"]["model"] = supervisor.name
            if not loads and name in supervisor.kept.adapters.lost:
                supervisor.kept.adapters.note(name, None)
                self._fleet.index_names()
                said = f"Success: LoRA adapter '{name}' removed successfully."
                return await exchange.client.answer(scope, PlainTextResponse(said))
            call = self._adapter_call(supervisor, name, request if loads else None)
            with contextlib.suppress(Moved), self._fleet.names.loading_adapter(name, supervisor):
                return await exchange.run(supervisor.gate, body, self._headers(scope), call)

    def _owner(self, adapter: str, scope: Scope) -> Supervisor:
        names, asked = self._fleet.names, routing.asked_model(scope)
        if (found := names.served.get(adapter)) and found.is_adapter and not asked:
            return found.supervisor
        supervisor = routing.find_model(self._fleet, caller_of(scope), asked, "?model=").supervisor
        if self._route == LOAD_ADAPTER and not names.is_free(adapter, supervisor):
            owner = f"The model '{found.supervisor.name}' already" if found else "Another soon"
            message = f"{owner} answers to that name. Choose another."
            raise ApiError(409, "name_taken", message, param="lora_name")
        return supervisor

    def _adapter_call(
        self, supervisor: Supervisor, name: str, request: dict[str, Any] | None
    ) -> Call:
        adapters, load = supervisor.kept.adapters, None

        async def prepare(engine: EngineProcess) -> None:
            nonlocal load
            routes.require(engine, self._rule, supervisor.name)
            if request:  # It may have been an alias.
                await engine.client.answer_to(supervisor.name, name, is_adapter=True)
                load = await asyncio.to_thread(Load, request)
            elif name in adapters.lost:
                raise Moved

        async def succeeded(engine: EngineProcess) -> None:
            adapters.note(name, load)
            self._fleet.index_names()
            adapters.cards = await engine.client.cards()
            await engine.client.stats.refresh(2)  # Has the digest that a replica must match.
            if load and (setup := supervisor.status.setup):
                room = setup.room_for_copies(self._fleet.launcher.settings.max_rollback_bytes)
                await asyncio.to_thread(load.copy, room - adapters.copied_bytes)

        return Call("POST", self._route, prepare, succeeded, outlives_client=True, urgent=True)


def relay_for(path: str) -> type[Relay]:
    if path in (LOAD_ADAPTER, UNLOAD_ADAPTER):
        return AdapterRelay
    return Relay if path in routes.INFERENCE_PATHS else AuxiliaryRelay
