"""One request's way to an engine and back, through as many tries as it takes."""

import asyncio
import errno
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from urllib.parse import quote

import aiohttp
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from draftgate.gateway.buffers import Account, Holding
from draftgate.gateway.errors import ApiError, unavailable
from draftgate.gateway.relay import sse
from draftgate.messages.tenants import USAGE_COMMENT, USAGE_HEADER, Usage
from draftgate.supervisor.admission.gate import Gate
from draftgate.supervisor.admission.quarantine import Quarantined
from draftgate.supervisor.admission.ticket import Interrupted, Reason, Ticket
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.waiting import first_of

CLIENT_LEFT = 499
PER_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"trailer", b"upgrade"}
_NOT_SENT_BACK = PER_HOP | {b"date", b"server", b"x-request-id", USAGE_HEADER}
# More than this is passed on in pieces, since a transport buffers whatever it is given.
_PIECE = 2**18
# What piles up, between the engine's socket and the client's, for a stream that is not read.
_LAGGING = 2**20
# Any write waits in the transport for a moment. Past this, the transport pauses.
_BEHIND = 2**16
# The OpenAI clients would otherwise send a request twice more after a 5xx.
_NO_RETRY = {"X-Should-Retry": "false"}

_MILESTONES = re.compile(rb"^event: response\.(created|completed|incomplete)$", re.MULTILINE)

_Headers = list[tuple[str, str]]
_Data = bytes | bytearray


@dataclass(frozen=True)
class Call:
    method: str
    target: str
    """The path and the query, encoded."""
    prepare: Callable[[EngineProcess], Awaitable[None]]
    """Raises if the engine must not get the request."""
    succeeded: Callable[[EngineProcess], Awaitable[None]] | None = None
    """Runs before the client hears of it. In a stream, that is before each of `_MILESTONES`."""
    outlives_client: bool = False
    urgent: bool = False
    background: Mapping[str, int] | None = None
    """By tenant, the work that is in the model's queue with no request open."""


class Exchange:
    def __init__(
        self,
        route: str,
        receive: Receive,
        send: Send,
        client_timeout: float,
        account: Account,
        unsent: Callable[[], int],
    ) -> None:
        self._unsent = unsent
        self.status = 500
        self.usage: Usage | None = None
        self._call: Call
        self._route, self._receive, self._send = route, receive, send
        self._client_timeout = client_timeout
        self._account, self._holding = account, Holding(account, "answer")
        self._answering = self._streams = False
        self._backlog: bytearray | None = None
        """The rest of a stream that is not being read, once the engine cannot wait for that."""
        self._broken_connections = 0
        self._blocked_since: float | None = None

    async def run(self, gate: Gate, body: bytes, headers: _Headers, call: Call) -> None:
        self._call, self._account.has_arrived, tenant = call, True, self._account.tenant
        with self._holding:
            with gate.ticket(
                (tenant, call.target, hash(body)),
                tenant,
                urgent=call.urgent,
                background=call.background,
            ) as ticket:
                watching = asyncio.create_task(self._watch_client(ticket))
                try:
                    last = await self._attempt(gate, ticket, body, headers, again=False)
                    # The gate ends this for a request that is the cause.
                    while last is None and not self._answering and self._broken_connections < 2:
                        last = await self._attempt(gate, ticket, body, headers, again=True)
                finally:
                    watching.cancel()
                ticket.answered = last is not None and self.status < 500
            await self._send_backlog()
            if last is None:
                raise _cut_short() if self._answering else _failed_twice()
            # Outside the attempt: the engine's part is over, whatever becomes of it now.
            await self._finish(last)

    async def answer(self, scope: Scope, response: Response) -> None:
        """One that needs no engine."""
        self.status = response.status_code
        await response(scope, self._receive, self._send)

    async def fail(self, scope: Scope, error: ApiError) -> None:
        self.status = error.status
        if self._answering:
            await self._finish(error.events(self._route))
        else:
            await self.answer(scope, error.response())

    async def give_way(self, scope: Scope, error: ApiError) -> None:
        """Its room has gone to another tenant, so nothing more may be kept for its client."""
        self._backlog = None
        if self._answering and (self._unsent() or not self._streams):
            self.status = CLIENT_LEFT
        else:
            await self.fail(scope, error)

    async def _attempt(
        self, gate: Gate, ticket: Ticket, body: bytes, headers: _Headers, *, again: bool
    ) -> _Data | None:
        """The last bytes of the answer, or None if the engine failed."""
        self._holding.resize(0)
        try:
            async with ticket.attempt():
                engine = await gate.admit(ticket, again=again)
                try:
                    await self._call.prepare(engine)
                    return await self._forward(engine, ticket, body, headers)
                except (aiohttp.ClientError, ConnectionError) as error:
                    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                        raise _out_of_descriptors() from None
                    # Asking also makes the next try wait for a new engine.
                    self._broken_connections += not await engine.is_lost()
        except Quarantined as found:
            raise (_failed_twice() if found.tried else _quarantined(found.seconds)) from None
        except Interrupted as interrupted:
            if interrupted.reason is Reason.CLIENT_GONE:
                raise ClientDisconnect from None
            if interrupted.reason is Reason.SHUTDOWN:
                raise shut_down() from None
        return None

    async def _forward(
        self, engine: EngineProcess, ticket: Ticket, body: bytes, headers: _Headers
    ) -> _Data | None:
        async with engine.client.session.request(
            self._call.method,
            URL(self._call.target, encoded=True),
            data=body if len(body) <= _PIECE else _in_pieces(body),
            headers=[*headers, ("content-length", str(len(body)))],
            allow_redirects=False,
        ) as response:
            if response.headers.get("Content-Type", "").startswith("text/event-stream"):
                return await self._stream(engine, ticket, response)
            # All at once, so that of several large answers some get through.
            self._holding.resize(response.content_length or 0)
            answer = bytearray()
            while piece := await response.content.read(_PIECE):
                answer += piece
                self._holding.resize(max(len(answer), self._holding.size))
            if response.status >= 500 and await engine.is_lost():
                return None
            if response.ok and self._call.succeeded:
                await self._call.succeeded(engine)
            await self._begin(engine, response)
            return answer

    async def _stream(
        self, engine: EngineProcess, ticket: Ticket, response: aiohttp.ClientResponse
    ) -> _Data | None:
        self._streams = True
        read, whole = response.content.readany, sse.WholeEvents()
        while data := await read():
            if whole.pending:
                self._holding.resize(len(whole.pending) + len(data) + len(self._backlog or b""))
            if not (data := whole.feed(data)):
                continue
            if USAGE_COMMENT in data:
                data, self.usage = sse.without_usage(data)
            failure = sse.error_status(data)
            if failure and await engine.is_lost():
                # Ours takes its place, and follows the tokens that came with it.
                if self._answering:
                    await self._pass_on(sse.before_error(data))
                return None
            if self._call.succeeded and _MILESTONES.search(data):
                await self._call.succeeded(engine)
            # Headers wait for the first event: until then the request can be tried again.
            if not self._answering:
                await self._begin(engine, response)
            self.status = failure or self.status
            await self._pass_on(data)
            if self._backlog is None and (self._unsent() > _BEHIND or self._holding.size):
                await self._await_reader(ticket, len(data))
        if not self._answering:
            await self._begin(engine, response)
        return whole.pending

    async def _await_reader(self, ticket: Ticket, size: int) -> None:
        is_behind = self._unsent() > _BEHIND
        self._hold_for_reader(max(self._holding.size, size + _LAGGING * is_behind))
        if is_behind:
            await first_of(self._pass_on(b""), ticket.hurried.wait())
        if self._unsent() > _BEHIND and ticket.hurried.is_set():
            self._backlog = bytearray()
        else:
            self._holding.resize(0)

    def _hold_for_reader(self, size: int) -> None:
        try:
            self._holding.resize(size)
        except ApiError:
            raise ClientDisconnect from None  # It would not read an error either.

    async def _pass_on(self, data: bytes) -> None:
        """Even with no data, it returns only once the client has caught up."""
        if self._backlog is not None:
            self._hold_for_reader(_LAGGING + len(self._backlog) + len(data))
            self._backlog += data
            return
        self._blocked_since = time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._blocked_since = None

    async def _send_backlog(self) -> None:
        backlog, self._backlog = self._backlog or b"", None
        try:
            await self._send_in_pieces(backlog, len(backlog))
        except TimeoutError:
            raise ClientDisconnect from None

    async def _send_in_pieces(self, data: _Data, end: int) -> None:
        for start in range(0, end, _PIECE):
            async with asyncio.timeout(self._client_timeout):
                await self._pass_on(bytes(data[start : start + _PIECE]))

    async def _begin(self, engine: EngineProcess, response: aiohttp.ClientResponse) -> None:
        lowered = [(name.lower(), value) for name, value in response.raw_headers]
        if usage := dict(lowered).get(USAGE_HEADER):
            self.usage = Usage.parse(usage)
        headers = [header for header in lowered if header[0] not in _NOT_SENT_BACK]
        headers.append((b"x-draftgate-drafter", quote(engine.drafter).encode()))
        self.status, self._answering = response.status, True
        await self._send({"type": "http.response.start", "status": self.status, "headers": headers})

    async def _finish(self, data: _Data) -> None:
        last = max(0, len(data) - 1) // _PIECE * _PIECE
        try:
            await self._send_backlog()
            await self._send_in_pieces(data, last)
            async with asyncio.timeout(self._client_timeout):
                await self._send({"type": "http.response.body", "body": bytes(data[last:])})
        except (TimeoutError, ClientDisconnect):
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
        if not (self._call.outlives_client and ticket.engine):
            ticket.interrupt(Reason.CLIENT_GONE)


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _PIECE):
        yield body[start : start + _PIECE]


def shut_down() -> ApiError:
    message = "The server shut down before this request was done. Send it again."
    return unavailable("shutting_down", message, 5)


def _out_of_descriptors() -> ApiError:
    message = "The server has no file descriptor left for this request. Try again shortly."
    return unavailable("out_of_descriptors", message, 2)


def _cut_short() -> ApiError:
    message = (
        "The engine failed or was stopped during this answer, which is incomplete. Send it again."
    )
    return ApiError(502, "engine_failed", message)


def _failed_twice() -> ApiError:
    message = (
        "The engine kept failing while it held this request, which may be the cause. "
        "It was not tried again."
    )
    return ApiError(502, "engine_failed_twice", message, headers=_NO_RETRY)


def _quarantined(seconds: float) -> ApiError:
    message = (
        f"The engine kept failing while it held this same request, so it is refused for another "
        f"{seconds:.0f} s (quarantine_seconds). Change the request, or send it after that."
    )
    return ApiError(400, "request_quarantined", message, headers=_NO_RETRY)
