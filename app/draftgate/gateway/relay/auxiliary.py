"""The relayed routes that run no model: stored responses, information and control."""

import json
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from starlette.types import Receive, Scope

from draftgate.gateway.body.read import read_bytes, read_json
from draftgate.gateway.buffers import Holding
from draftgate.gateway.errors import ApiError
from draftgate.gateway.relay import routes, routing
from draftgate.gateway.relay.exchange import Call, Exchange
from draftgate.gateway.relay.inference import Relay
from draftgate.gateway.relay.routes import RouteClass
from draftgate.messages.launch import LOAD_ADAPTER, UNLOAD_ADAPTER
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.model import Supervisor


class AuxiliaryRelay(Relay):
    async def _relay(
        self, scope: Scope, receive: Receive, exchange: Exchange, holding: Holding
    ) -> None:
        route, limits = self._rule, self._fleet.config.server
        adapter = None
        if route.path in (LOAD_ADAPTER, UNLOAD_ADAPTER):
            body, _ = await read_json(scope, receive, limits, holding)
            adapter = json.loads(body)
        else:
            body = await read_bytes(scope, receive, limits, holding)
        supervisor = await self._find(scope, adapter)
        scope["state"]["model"] = supervisor.name
        parts = {name: quote(value, safe="") for name, value in scope["path_params"].items()}
        query = parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True)
        query = [(name, value) for name, value in query if name != "model"]
        call = Call(
            route.method,
            (route.engine_path or route.path).format(**parts)
            + f"?{urlencode(query)}" * bool(query),
            partial(routes.require, route=route, model=supervisor.name),
            partial(self._note_adapter, supervisor, adapter) if adapter else None,
            # Cut short, it might take effect unseen.
            outlives_client=route.kind is RouteClass.CONTROL,
            urgent=route.kind is RouteClass.CONTROL,
        )
        await exchange.run(supervisor.gate, body, self._headers(scope), call)

    async def _find(self, scope: Scope, adapter: dict[str, Any] | None) -> Supervisor:
        fleet, route, asked = self._fleet, self._rule, routing.asked_model(scope)
        if adapter is not None:
            return self._owner(str(adapter.get("lora_name", "")), asked)
        if not asked and route.kind is RouteClass.STORED:
            return await routing.find_holder(fleet, scope["path_params"]["response_id"])
        if not asked and route.kind is RouteClass.PAGE:
            engines = {name: each.status.engine for name, each in fleet.models.items()}
            having = (name for name, e in engines.items() if e and routes.has(e, route))
            asked = next(having, next(iter(fleet.models), None))
        return routing.find_model(fleet, asked, "?model=")

    def _owner(self, adapter: str, asked: str | None) -> Supervisor:
        owner = self._fleet.by_served_name.get(adapter)
        is_adapter = owner is not None and adapter in owner.adapter_names
        if owner and is_adapter and not asked:
            return owner
        supervisor = routing.find_model(self._fleet, asked, "?model=")
        if owner and self._rule.path == LOAD_ADAPTER and not (is_adapter and owner is supervisor):
            message = f"The model '{owner.name}' already answers to that name. Choose another."
            raise ApiError(409, "name_taken", message, param="lora_name")
        return supervisor

    async def _note_adapter(
        self, supervisor: Supervisor, request: dict[str, Any], engine: EngineProcess
    ) -> None:
        await supervisor.adapters.note(
            request, engine.client, loaded=self._rule.path == LOAD_ADAPTER
        )
        self._fleet.index_names()
