"""One request's way to an engine and back, through as many tries as it takes."""

import asyncio
import errno
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from urllib.parse import quote

import aiohttp
from starlette.requests import ClientDisconnect
from starlette.types import Scope
from yarl import URL

from draftgate.gateway.buffers import Account, Holding
from draftgate.gateway.errors import ApiError
from draftgate.gateway.relay import failures, sse
from draftgate.gateway.relay.continuation import Continuation, split
from draftgate.gateway.relay.delivery import CLIENT_LEFT, PIECE, Data, Delivery
from draftgate.gateway.relay.failover import Failover
from draftgate.messages.api_errors import RESPONSES
from draftgate.messages.tenants import USAGE_COMMENT, USAGE_HEADER, Usage
from draftgate.supervisor.admission.gate import Gate, Unavailable
from draftgate.supervisor.admission.quarantine import Quarantined
from draftgate.supervisor.admission.ticket import Interrupted, Reason, Ticket
from draftgate.supervisor.engine.process import EngineProcess

PER_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"trailer", b"upgrade"}
_NOT_SENT_BACK = PER_HOP | {b"date", b"server"}
_MILESTONES = re.compile(rb"^event: response\.(created|completed|incomplete)$", re.MULTILINE)
# A stream that has got this many events further is past whatever killed its last engine.
_HEADWAY = 8

_Headers = list[tuple[str, str]]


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
    failover: Failover | None = None


@dataclass
class _Trip:
    """A request at one model."""

    gate: Gate
    ticket: Ticket
    call: Call
    body: bytes
    headers: _Headers


class Exchange:
    def __init__(self, route: str, client: Delivery, account: Account, *, from_peer: bool) -> None:
        """A request `from_peer` is taken at once or not at all, and gets the engine's notes."""
        self.client, self.continuation = client, Continuation(Holding(account, "answer"))
        self.usage: Usage | None = None
        self.on_event: Callable[[str], None] = lambda event: None
        """Is told `continued`, `cut_short` and `handed_on`."""
        self._account, self._from_peer = account, from_peer
        self._is_numbered, self._sequence_number = route.startswith(RESPONSES), -1
        self._streams = False
        self._broken_connections = 0

    async def run(self, gate: Gate, body: bytes, headers: _Headers, call: Call) -> None:
        client, tenant, self._account.has_arrived = self.client, self._account.tenant, True
        key = tenant, call.target, hash(body)
        with client.holding:
            with gate.ticket(key, tenant, urgent=call.urgent, background=call.background) as ticket:
                ticket.can_go_on = lambda: self._streams and self._can_try_again
                trip = _Trip(gate, ticket, call, body, headers)
                watching = asyncio.create_task(self._watch_client(trip))
                try:
                    last = await self._attempt(trip, again=client.has_begun)
                    # The gate ends this for a request that is the cause.
                    while last is None and self._can_try_again and self._broken_connections < 2:
                        await client.send_backlog()
                        last = await self._attempt(trip, again=True)
                finally:
                    watching.cancel()
                    client.end_pause()
                ticket.answered = last is not None and client.status < 500
            await client.send_backlog()
            if last is None:
                raise failures.cut_short() if client.has_begun else failures.failed_twice()
            # Outside the attempt: the engine's part is over, whatever becomes of it now.
            await client.finish(last)

    async def fail(self, scope: Scope, error: ApiError) -> None:
        if not self.client.has_begun:
            await self.client.answer(scope, error.response(scope))
            return
        if error.status == 404:
            error = failures.cut_short("its model or its adapter has gone")
        self.client.status = error.status
        self.on_event("cut_short")
        await self.client.finish(error.events(scope, self._sequence_number + 1))

    async def give_way(self, scope: Scope, error: ApiError) -> None:
        """Its room has gone to another tenant, so nothing more may be kept for its client."""
        self.client.backlog = None
        if self.client.has_begun and (self.client.unsent() or not self._streams):
            self.client.status = CLIENT_LEFT
        else:
            await self.fail(scope, error)

    @property
    def _can_try_again(self) -> bool:
        return not self.client.has_begun or self.continuation.is_possible

    async def _attempt(self, trip: _Trip, *, again: bool) -> Data | None:
        """The last bytes of the answer, or None if the engine or the other replica failed."""
        self.client.holding.resize(0)
        self.usage = None
        if self.client.has_begun:
            self.client.pause()
        try:
            async with trip.ticket.attempt():
                if engine := await self._enter(trip, again=again):
                    return await self._ask(trip, engine)
                with trip.gate.away(trip.ticket):
                    return await self._offer(trip)
        except Quarantined as found:
            tried = found.tried
            raise (
                failures.failed_twice() if tried else failures.quarantined(found.seconds)
            ) from None
        except Interrupted as interrupted:
            if interrupted.reason is Reason.CLIENT_GONE:
                raise ClientDisconnect from None
            if interrupted.reason is Reason.SHUTDOWN:
                raise failures.shut_down() from None
        return None

    async def _enter(self, trip: _Trip, *, again: bool) -> EngineProcess | None:
        """None when it is time to offer the request to another replica."""
        gate, failover = trip.gate, trip.call.failover
        may_leave = failover and failover.may_offer(gate, trip.ticket)
        if not (may_leave or (self._from_peer and not again)):
            return await gate.admit(trip.ticket, again=again)
        try:
            async with asyncio.timeout(failover.next_pause() if failover else 0):
                engine = await gate.admit(trip.ticket, again=again)
        except TimeoutError:
            if failover:
                return None
            raise failures.not_taken("its model cannot serve now") from None
        except Unavailable as refusal:
            if failover and failover.is_hopeful and refusal.code != "hold_timeout":
                return None
            raise
        if failover:
            failover.start_over()
        return engine

    async def _ask(self, trip: _Trip, engine: EngineProcess) -> Data | None:
        try:
            await trip.call.prepare(engine)
            async with self._request(trip, engine.client.session, "", []) as response:
                return await self._relay(trip, response, engine)
        except (aiohttp.ClientError, ConnectionError) as error:
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                raise failures.out_of_descriptors() from None
            # Asking also makes the next try wait for a new engine.
            self._broken_connections += not await engine.is_lost()
        return None

    async def _offer(self, trip: _Trip) -> Data | None:
        failover = trip.call.failover
        assert failover
        session, headers = failover.replicas.session, failover.headers(trip.gate)
        try:
            async with self._request(trip, session, failover.url, headers) as response:
                # With a 502 the request has been in an engine there, and may have killed it.
                failover.is_taken = response.status == 502
                # Even a 400 may be due to the limits there, so the model here has the last word.
                if response.status >= 300 or not self._suits(response):
                    failover.note_refusal(await _refusal(response))
                    return None
                failover.is_taken = True
                self.on_event("handed_on")
                return await self._relay(trip, response, None)
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            never_sent = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
            failover.is_taken = failover.is_taken or not isinstance(error, never_sent)
            failover.note_refusal(str(error) or type(error).__name__)
        return None

    def _request(
        self, trip: _Trip, session: aiohttp.ClientSession, base: str, more: _Headers
    ) -> "aiohttp.client._RequestContextManager":
        notes, body, headers = b"", trip.body, [*trip.headers, *more]
        if self.continuation.is_possible:
            notes, header = self.continuation.request()
            headers.append(header)
        return session.request(
            trip.call.method,
            URL(base + trip.call.target, encoded=True),
            data=_in_pieces(notes, body) if notes or len(body) > PIECE else body,
            headers=[*headers, ("content-length", str(len(notes) + len(body)))],
            allow_redirects=False,
        )

    def _suits(self, response: aiohttp.ClientResponse) -> bool:
        """A stream goes on only as a stream."""
        return _is_stream(response) or not self.continuation.is_possible

    async def _relay(
        self, trip: _Trip, response: aiohttp.ClientResponse, engine: EngineProcess | None
    ) -> Data | None:
        """With no `engine`, the response is another replica's."""
        if _is_stream(response):
            return await self._stream(trip, response, engine)
        holding = self.client.holding
        # All at once, so that of several large answers some get through.
        holding.resize(response.content_length or 0)
        answer = bytearray()
        while piece := await response.content.read(PIECE):
            answer += piece
            holding.resize(max(len(answer), holding.size))
        if engine and response.status >= 500 and await engine.is_lost():
            return None
        if not self._suits(response):
            refusal = failures.cut_short if self.client.has_begun else failures.not_taken
            raise refusal(_message(answer) or f"the new engine answered {response.status}")
        if engine and response.ok and trip.call.succeeded:
            await trip.call.succeeded(engine)
        await self._begin(response, engine)
        return answer

    async def _stream(
        self, trip: _Trip, response: aiohttp.ClientResponse, engine: EngineProcess | None
    ) -> Data | None:
        client, continuation, succeeded = self.client, self.continuation, trip.call.succeeded
        read, whole, self._streams = response.content.readany, sse.WholeEvents(), True
        if client.has_begun:
            self.on_event("continued")
        acquitted_at = continuation.position.events + _HEADWAY if trip.ticket.failures else None
        while data := await read():
            if whole.pending:
                client.holding.resize(len(whole.pending) + len(data) + len(client.backlog or b""))
            if not (data := whole.feed(data)):
                continue
            if data.find(USAGE_COMMENT) >= 0:
                events, self.usage = sse.without_usage(data)
                data = data if self._from_peer else events
            failure = sse.error_status(data)
            if failure and (await engine.is_lost() if engine else failure >= 500):
                # The tokens that came with it still count.
                if client.has_begun:
                    await self._pass_on(sse.before_error(data))
                return None
            if engine and succeeded and _MILESTONES.search(data):
                await succeeded(engine)
            # Headers wait for the first event: until then the request can be tried again.
            if not client.has_begun:
                await self._begin(response, engine)
            client.status = failure or client.status
            await self._pass_on(data)
            if acquitted_at and continuation.position.events >= acquitted_at:
                acquitted_at = None
                trip.gate.acquit(trip.ticket)
            if client.lags:
                await client.await_reader(len(data), trip.ticket.hurried)
        if not client.has_begun:
            await self._begin(response, engine)
        return whole.pending

    async def _pass_on(self, data: bytes) -> None:
        if data:
            events, notes = split(data)
            await self.client.pass_on(data if self._from_peer else events)
            self.continuation.passed_on(events, notes)
            if self._is_numbered:
                self._sequence_number = sse.last_number(events, self._sequence_number)

    async def _begin(self, response: aiohttp.ClientResponse, engine: EngineProcess | None) -> None:
        lowered = [(name.lower(), value) for name, value in response.raw_headers]
        if usage := dict(lowered).get(USAGE_HEADER):
            self.usage = Usage.parse(usage)
        headers = [
            (name, value)
            for name, value in lowered
            if name not in _NOT_SENT_BACK and (self._from_peer or name != USAGE_HEADER)
        ]
        if engine:
            headers.append((b"x-draftgate-drafter", quote(engine.drafter).encode()))
        await self.client.begin(response.status, headers)

    async def _watch_client(self, trip: _Trip) -> None:
        await self.client.until_gone()
        if not (trip.call.outlives_client and trip.ticket.engine):
            trip.ticket.interrupt(Reason.CLIENT_GONE)


def _is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Type", "").startswith("text/event-stream")


async def _refusal(response: aiohttp.ClientResponse) -> str:
    """For the log. The message of a 400 or a 422 may quote the request."""
    is_private = response.status in (400, 422)
    message = None if is_private else _message(await response.content.read(PIECE))
    return f"it answered {response.status}" + (f", {message!r}" if message else "")


def _message(answer: Data) -> str | None:
    try:
        return str(json.loads(answer)["error"]["message"])[:300].rstrip(".")
    except (ValueError, LookupError, TypeError):
        return None


async def _in_pieces(*parts: bytes) -> AsyncIterator[bytes]:
    for part in parts:
        for start in range(0, len(part), PIECE):
            yield part[start : start + PIECE]
