"""The inference routes: plain ASGI, since every streamed token passes through here."""

import asyncio
import traceback
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from draftgate.capture.recorder import Recorders
from draftgate.capture.records import RESPONSES
from draftgate.config.keys import Keys
from draftgate.gateway.body.json_fields import Peek
from draftgate.gateway.body.read import read_form, read_json
from draftgate.gateway.buffers import Account, Buffers, Holding, no_room
from draftgate.gateway.errors import ApiError, unavailable
from draftgate.gateway.http.caller import Caller, caller_of
from draftgate.gateway.http.protocol import hang_up
from draftgate.gateway.relay import routes, routing
from draftgate.gateway.relay.delivery import CLIENT_LEFT, Delivery
from draftgate.gateway.relay.exchange import PER_HOP, Call, Exchange
from draftgate.gateway.relay.failover import Failover, Replicas, require_equal
from draftgate.gateway.relay.failures import not_taken, shut_down
from draftgate.gateway.relay.routes import INFERENCE, Relayed, RouteClass
from draftgate.gateway.relay.tally import Tally
from draftgate.messages.continuation import ROUTES, Resumption
from draftgate.messages.tenants import APART_HEADER, HEADER_PREFIX, TENANT_HEADER
from draftgate.supervisor.admission.gate import Moved, Unavailable
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.names import Destination

_NOT_SENT_ON = PER_HOP | {
    *(b"host", b"content-length", b"content-type", b"expect", b"accept-encoding", b"origin"),
    *(b"proxy-authorization", b"x-request-id", b"http2-settings", b"content-encoding"),
}
_WITH_KEYS = _NOT_SENT_ON | {b"authorization", b"x-api-key", b"api-key"}


class Relay:
    def __init__(
        self,
        rule: Relayed,
        fleet: Fleet,
        tally: Tally,
        *,
        keys: Keys,
        recorders: Recorders,
        buffers: Buffers,
        replicas: Replicas,
    ) -> None:
        self._rule, self._route, self._fleet, self._tally = rule, rule.path, fleet, tally
        self._keys, self._recorders, self._buffers = keys, recorders, buffers
        self._replicas = replicas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits, state, caller = self._fleet.config.server, scope["state"], caller_of(scope)
        unsent, eviction = state["transport"].get_write_buffer_size, asyncio.timeout(None)
        account = Account(self._buffers, caller.tenant, lambda: eviction.reschedule(0))
        client = Delivery(receive, send, limits.client_timeout, Holding(account, "answer"), unsent)
        exchange = Exchange(self._route, client, account, from_peer=caller.is_peer)
        exchange.on_event = lambda event: self._tally.note_event(state.get("model", ""), event)
        try:
            async with eviction:
                with self._tally.admitted(caller, runs_model=self._rule.kind in INFERENCE), account:
                    head = sum(len(name) + len(value) for name, value in scope["headers"])
                    Holding(account, "head").resize(head)
                    await self._relay(scope, receive, exchange, Holding(account, "body"))
        except TimeoutError as error:
            if not eviction.expired():
                raise
            _free_frames(error)
            await exchange.give_way(scope, no_room("request", self._buffers))
        except ApiError as error:
            _free_frames(error)
            await exchange.fail(scope, error)
        except Unavailable as refusal:
            _free_frames(refusal)
            await exchange.fail(scope, unavailable(refusal.code, refusal.message, refusal.wait))
        except ClientDisconnect as gone:
            _free_frames(gone)
            client.status = CLIENT_LEFT
        except asyncio.CancelledError:
            # uvicorn's way to end an upload that outlasts the server.
            await exchange.fail(scope, shut_down())
        finally:
            state["status"] = client.status
            if not caller.is_peer:  # The replica that the client reached counts it.
                state["usage"] = exchange.usage
                self._tally.note(caller.tenant, state.get("model", ""), self._route, client.status)
        if client.status == CLIENT_LEFT:
            await hang_up(scope)

    async def _relay(
        self, scope: Scope, receive: Receive, exchange: Exchange, holding: Holding
    ) -> None:
        limits, state, caller = self._fleet.config.server, scope["state"], caller_of(scope)
        is_form = self._rule.kind is RouteClass.FORM
        if caller.is_peer and self._route in ROUTES:
            receive = await self._take_over(scope, receive, exchange, holding)
        body, peek = await (read_form if is_form else read_json)(scope, receive, limits, holding)
        asked = routing.asked_model(scope) if peek.model in (None, "") else peek.model
        headers = self._headers(scope)
        # vLLM prefers the header, which must not displace an id that the body gave.
        if peek.request_id is None or state["request_id_given"]:
            headers.append(("x-request-id", state["request_id"]))
        failover = None
        while True:
            to = self._destination(caller, asked, peek)
            supervisor = to.supervisor
            state["model"] = supervisor.name
            routing.check_limits(peek, limits.max_n, supervisor.model.per_request_length)
            routing.check_sequences(peek, limits.sequence_limit)
            if not (peek.model or is_form):
                body = routing.with_model(body, to.name)
            stores = partial(note_responses, supervisor) if self._route == RESPONSES else None
            prepare, queued = (
                partial(self._prepare, scope, to),
                supervisor.kept.responses.background,
            )
            failover = self._failover(caller, to, failover)
            call = Call("POST", self._route, prepare, stores, background=queued, failover=failover)
            try:
                await exchange.run(supervisor.gate, body, headers, call)
                break
            except Moved:
                await routing.await_move(self._fleet, to)
        # As the rules are now: a reload may have ended capture since the request came.
        rules = self._fleet.config.tenants.get(caller.tenant, caller.rules)
        recorder = self._recorders.get(supervisor.name)
        if recorder and rules.capture and exchange.client.status == 200 and not caller.is_peer:
            recorder.offer(self._route, to.name if to.is_adapter else None, caller.tenant, body)

    def _destination(self, caller: Caller, asked: object, peek: Peek) -> Destination:
        if asked is None and isinstance(earlier := peek.previous_response_id, str):
            return routing.find_author(self._fleet, caller, earlier)
        to = routing.find_model(self._fleet, caller, asked)
        if to.is_adapter and not peek.model and self._rule.kind is RouteClass.FORM:
            message = "Name an adapter in the form's `model`, and not in the URL."
            raise ApiError(400, "model_required", message, param="model")
        return to

    async def _take_over(
        self, scope: Scope, receive: Receive, exchange: Exchange, holding: Holding
    ) -> Receive:
        """Reads the notes of a stream that another replica began, which come before its body."""
        try:
            resumption = Resumption.of(scope)
        except ValueError as error:
            raise not_taken(f"its place in the stream cannot be read: {error}") from None
        if resumption:
            holding.resize(resumption.size)
            try:
                async with asyncio.timeout(self._fleet.config.server.client_timeout):
                    notes, receive = await resumption.read_notes(scope, receive)
            except TimeoutError:
                raise ClientDisconnect from None
            holding.resize(0)
            exchange.continuation.take_over(notes, resumption.position)
        return receive

    def _failover(self, caller: Caller, to: Destination, last: Failover | None) -> Failover | None:
        url, engine = self._fleet.config.server.failover_url, to.supervisor.gate.last_engine
        # A response that another replica stored could not be asked for here.
        stores = self._route == RESPONSES and engine and engine.client.abilities.stores_responses
        if not url or caller.is_peer or stores:
            return None
        adapter = to.name if to.is_adapter else None
        return Failover(self._replicas, url, adapter, is_taken=bool(last and last.is_taken))

    async def _prepare(self, scope: Scope, to: Destination, engine: EngineProcess) -> None:
        if caller_of(scope).is_peer:
            require_equal(Headers(scope=scope), engine, to.name if to.is_adapter else None)
        if self._route == RESPONSES:
            # vLLM answers before it has computed anything, and a swap could then not try again.
            await to.supervisor.kept.sleep.until_awake(engine.client)
        if not self._fleet.names.still_leads(to):
            raise Moved
        routes.require(engine, self._rule, to.supervisor.name)
        await engine.client.answer_to(to.supervisor.name, to.name, is_adapter=to.is_adapter)

    def _headers(self, scope: Scope) -> list[tuple[str, str]]:
        # With no keys of ours, a `--middleware` in the engine may be checking its own.
        keyed = self._keys.api.is_required or self._keys.admin.is_required
        withheld = _WITH_KEYS if keyed else _NOT_SENT_ON
        sent_on = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in scope["headers"]
            if name not in withheld and value.isascii() and not name.startswith(HEADER_PREFIX)
        ]
        if tenant := caller_of(scope).tenant:
            sent_on.append((TENANT_HEADER, tenant))
            if len(self._keys.api.tenants) > 1:
                shares = self._fleet.config.server.share_prefix_cache
                sent_on.append((APART_HEADER, "but-caches" if shares else "all"))
        if self._rule.kind is RouteClass.FORM:
            kind = next(value for name, value in scope["headers"] if name == b"content-type")
            return [*sent_on, ("content-type", kind.decode("latin-1"))]
        return [*sent_on, ("content-type", "application/json")]


async def note_responses(supervisor: Supervisor, _: EngineProcess) -> None:
    await supervisor.kept.responses.update()


def _free_frames(error: BaseException | None) -> None:
    """Its frames hold a body that is no longer counted, often in a cycle that outlives it."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
