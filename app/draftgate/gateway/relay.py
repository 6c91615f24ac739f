"""The inference routes: plain ASGI, since every streamed token passes through here."""

import asyncio
import collections
import re
import time
from urllib.parse import quote

import aiohttp
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from draftgate.gateway import routing
from draftgate.gateway.body import read_json
from draftgate.gateway.capture import Recorders
from draftgate.gateway.errors import ApiError, unavailable
from draftgate.gateway.protocol import hang_up
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.gate import Gate, Interrupted, Reason, Ticket, Unavailable
from draftgate.supervisor.process import EngineProcess

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
)
CLIENT_LEFT = 499
_PER_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"trailer", b"upgrade"}
_NOT_SENT_ON = _PER_HOP | {
    *(b"host", b"content-length", b"content-type", b"expect", b"accept-encoding", b"origin"),
    *(b"proxy-authorization", b"x-request-id"),
}
_KEY_HEADERS = {b"authorization", b"x-api-key", b"api-key"}
_NOT_SENT_BACK = _PER_HOP | {b"date", b"server", b"x-request-id"}
_ERROR_EVENT = re.compile(rb'event: error\n|data: ?\{ ?"error"')

RequestCounts = collections.Counter[tuple[str, str, int]]


class Relay:
    def __init__(
        self,
        route: str,
        fleet: Fleet,
        counts: RequestCounts,
        *,
        keyed: bool,
        recorders: Recorders | None = None,
    ) -> None:
        self._route, self._fleet, self._counts = route, fleet, counts
        self._recorders = recorders or {}
        # With no keys of ours, a `--middleware` in the engine may be checking its own.
        self._withheld = _NOT_SENT_ON | _KEY_HEADERS if keyed else _NOT_SENT_ON

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits, state = self._fleet.config.server, scope["state"]
        exchange = Exchange(self._route, receive, send, limits.client_timeout)
        try:
            body, peek = await read_json(scope, receive, limits)
            supervisor = routing.find_model(self._fleet, peek.model)
            state["model"] = supervisor.name
            routing.check_limits(peek, limits.max_n, supervisor.model.per_request_length)
            if not peek.model:
                body = routing.with_model(body, supervisor.name)
            headers = self._headers(scope)
            # vLLM prefers the header, which must not displace an id that the body gave.
            if peek.request_id is None or state["request_id_given"]:
                headers.append(("x-request-id", state["request_id"]))
            await exchange.run(supervisor.gate, body, headers)
            if exchange.status == 200 and (recorder := self._recorders.get(supervisor.name)):
                recorder.offer(self._route, peek.model, body)
        except ApiError as error:
            await exchange.fail(scope, error)
        except Unavailable as refusal:
            await exchange.fail(scope, unavailable(refusal.code, refusal.message, refusal.wait))
        except ClientDisconnect:
            exchange.status = CLIENT_LEFT
        except asyncio.CancelledError:
            # uvicorn's way to end an upload that outlasts the server.
            await exchange.fail(scope, _shut_down())
        finally:
            state["status"] = exchange.status
            self._counts[state.get("model", ""), self._route, exchange.status] += 1
        if exchange.status == CLIENT_LEFT:
            await hang_up(scope)

    def _headers(self, scope: Scope) -> list[tuple[str, str]]:
        sent_on = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in scope["headers"]
            if name not in self._withheld and value.isascii()
        ]
        return [*sent_on, ("content-type", "application/json")]


def _shut_down() -> ApiError:
    message = "The server shut down before this request was done. Send it again."
    return unavailable("shutting_down", message, 5)


class Exchange:
    """One request and its answer."""

    def __init__(self, route: str, receive: Receive, send: Send, client_timeout: float) -> None:
        self.status = 500
        self._route, self._receive, self._send = route, receive, send
        self._client_timeout = client_timeout
        self._answering = False
        self._blocked_since: float | None = None

    async def run(self, gate: Gate, body: bytes, headers: list[tuple[str, str]]) -> None:
        with gate.ticket() as ticket:
            watching = asyncio.create_task(self._watch_client(ticket))
            try:
                last = await self._attempt(gate, ticket, body, headers, again=False)
                if last is None and not self._answering:
                    last = await self._attempt(gate, ticket, body, headers, again=True)
            finally:
                watching.cancel()
        if last is None:
            raise self._engine_failed()
        # Outside the attempt: the engine's part is over, whatever becomes of it now.
        await self._finish(last)

    async def fail(self, scope: Scope, error: ApiError) -> None:
        self.status = error.status
        if self._answering:
            await self._finish(error.events(self._route))
        else:
            await error.response()(scope, self._receive, self._send)

    async def _attempt(
        self,
        gate: Gate,
        ticket: Ticket,
        body: bytes,
        headers: list[tuple[str, str]],
        *,
        again: bool,
    ) -> bytes | None:
        """The last bytes of the answer, or None if the engine failed."""
        try:
            async with ticket.attempt():
                engine = await gate.admit(ticket, again=again)
                try:
                    return await self._forward(engine, body, headers)
                except (aiohttp.ClientError, ConnectionError):
                    if not self._answering:
                        await engine.is_lost()  # So that the second try waits for a new one.
        except Interrupted as interrupted:
            if interrupted.reason is Reason.CLIENT_GONE:
                raise ClientDisconnect from None
            if interrupted.reason is Reason.SHUTDOWN:
                raise _shut_down() from None
        return None

    async def _forward(
        self, engine: EngineProcess, body: bytes, headers: list[tuple[str, str]]
    ) -> bytes | None:
        async with engine.session.post(
            self._route, data=body, headers=headers, allow_redirects=False
        ) as response:
            if response.headers.get("Content-Type", "").startswith("text/event-stream"):
                return await self._stream(engine, response)
            answer = await response.read()
            if response.status >= 500 and await engine.is_lost():
                return None
            await self._begin(engine, response)
            return answer

    async def _stream(
        self, engine: EngineProcess, response: aiohttp.ClientResponse
    ) -> bytes | None:
        """Only whole events go out, so that an error event can always follow."""
        read, send, pending = response.content.readany, self._send, b""
        while data := await read():
            if pending:
                data, pending = pending + data, b""
            if not data.endswith(b"\n\n"):
                whole, end, pending = data.rpartition(b"\n\n")
                if not (data := whole + end):
                    continue
            if not self._answering:
                # Headers wait for the first event: until then the request can be tried again.
                if _ERROR_EVENT.match(data) and await engine.is_lost():
                    return None
                await self._begin(engine, response)
            self._blocked_since = time.monotonic()
            await send({"type": "http.response.body", "body": data, "more_body": True})
            self._blocked_since = None
        if not self._answering:
            await self._begin(engine, response)
        return pending

    async def _begin(self, engine: EngineProcess, response: aiohttp.ClientResponse) -> None:
        lowered = ((name.lower(), value) for name, value in response.raw_headers)
        headers = [header for header in lowered if header[0] not in _NOT_SENT_BACK]
        headers.append((b"x-draftgate-drafter", quote(engine.drafter).encode()))
        self.status, self._answering = response.status, True
        await self._send({"type": "http.response.start", "status": self.status, "headers": headers})

    async def _finish(self, last: bytes) -> None:
        message: Message = {"type": "http.response.body", "body": last}
        try:
            async with asyncio.timeout(self._client_timeout):
                await self._send(message)
        except TimeoutError:
            self.status = CLIENT_LEFT

    async def _watch_client(self, ticket: Ticket) -> None:
        """End the request when its client leaves or stops reading."""
        waited = 0.0
        while waited < self._client_timeout:
            try:
                async with asyncio.timeout(self._client_timeout - waited):
                    if (await self._receive())["type"] == "http.disconnect":
                        break
            except TimeoutError:
                waited = time.monotonic() - (self._blocked_since or time.monotonic())
        ticket.interrupt(Reason.CLIENT_GONE)

    def _engine_failed(self) -> ApiError:
        if self._answering:
            message = "The engine failed during this answer, which is incomplete. Send it again."
            return ApiError(502, "engine_failed", message)
        message = (
            "The engine failed twice while it held this request, which may be the cause. "
            "It was not tried again."
        )
        # The OpenAI clients would otherwise send it twice more.
        return ApiError(502, "engine_failed_twice", message, headers={"X-Should-Retry": "false"})
