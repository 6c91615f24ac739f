"""Request ids and the access log. Neither bodies, queries nor keys are ever written."""

import json
import time
from collections.abc import Awaitable
from datetime import UTC, datetime
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftgate.config.schema import Server
from draftgate.gateway.http.scope import request_id, route_path
from draftgate.host.shortages import shortage
from draftgate.messages.api_errors import id_headers


class Access:
    def __init__(self, app: ASGIApp, settings: Server) -> None:
        self._app, self._format = app, settings.access_log
        self._unlogged = set(settings.disable_access_log_for_endpoints)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), 500
        route, own_id = route_path(scope), request_id(scope).encode()
        ids = {name.encode(): own_id for name in id_headers(route)}

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                others = (each for each in message.get("headers", ()) if each[0] not in ids)
                message["headers"] = [*others, *ids.items()]
                if shortage.is_on:  # An idle connection would keep its descriptor from others.
                    message["headers"].append((b"connection", b"close"))
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if self._format != "off" and route not in self._unlogged:
                # The relay knows better: a stream may fail after its 200.
                self._write(
                    scope, scope["state"].get("status", status), time.perf_counter() - began
                )

    def _write(self, scope: Scope, status: int, seconds: float) -> None:
        state, path = scope["state"], quote(scope["path"][:300], errors="replace")
        client = scope["client"][0] if scope.get("client") else "-"
        tenant = caller.tenant if (caller := state.get("caller")) else ""
        prompt_tokens, output_tokens = state.get("usage") or (None, None)
        if self._format == "json":
            line = json.dumps(
                {
                    "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                    "client": client,
                    "method": scope["method"],
                    "path": path,
                    "status": status,
                    "seconds": round(seconds, 4),
                    "model": state.get("model"),
                    "request_id": state["request_id"],
                    "tenant": tenant or None,
                    "prompt_tokens": prompt_tokens,
                    "output_tokens": output_tokens,
                }
            )
        else:
            line = (
                f"{time.strftime('%Y-%m-%d %H:%M:%S')} {client} {scope['method']} {path} {status} "
                f"{seconds:.3f}s model={state.get('model', '-')} id={state['request_id']}"
            )
            line += f" tenant={tenant}" * bool(tenant)
            line += f" tokens={prompt_tokens}+{output_tokens}" * bool(prompt_tokens)
        print(line, flush=True)  # `serve` has made sure that this neither waits nor fails.
