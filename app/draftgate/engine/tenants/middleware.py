"""Reads the gateway's headers about a request's tenant, and tells it what the request used."""

from collections.abc import Awaitable

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftgate.engine.tenants.context import Visit, visit
from draftgate.messages.api_errors import Problem
from draftgate.messages.tenants import (
    APART_HEADER,
    TENANT_HEADER,
    USAGE_COMMENT,
    USAGE_HEADER,
    Usage,
)

_TENANT, _APART = TENANT_HEADER.encode(), APART_HEADER.encode()


def with_visits(app: ASGIApp, failed: list[str]) -> ASGIApp:
    """`failed` are the patches that would keep tenants apart, and could not be applied."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        if not (tenant := headers.get(_TENANT)):
            return await app(scope, receive, send)
        apart = headers.get(_APART)
        if apart and failed:
            message = (
                f"Tenants cannot be kept apart on this vLLM, where {', '.join(failed)} failed."
            )
            problem = Problem(501, "tenants_not_apart", f"{message} Use a supported one.")
            body = problem.body(scope["path"], headers.get(b"x-request-id", b"").decode() or None)
            return await JSONResponse(body, problem.status)(scope, receive, send)
        token = visit.set(own := Visit(tenant.decode(), bool(apart), apart == b"but-caches"))
        try:
            return await app(scope, receive, _with_usage(send, own))
        finally:
            visit.reset(token)

    return call


def _with_usage(send: Send, own: Visit) -> Send:
    streams = False

    def usage() -> bytes:
        return bytes(Usage(own.prompt_tokens, own.output_tokens))

    def send_with_usage(message: Message) -> Awaitable[None]:
        nonlocal streams
        if message["type"] == "http.response.start":
            headers = message.get("headers", ())
            streams = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
            message["headers"] = headers if streams else [*headers, (USAGE_HEADER, usage())]
        elif streams and not message.get("more_body"):
            message["body"] = message.get("body", b"") + USAGE_COMMENT + usage() + b"\n\n"
        return send(message)

    return send_with_usage
