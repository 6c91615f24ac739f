"""Puts notes on each stream. Of one that goes on, it holds back what the client already has."""

import logging
from collections.abc import Awaitable

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftgate.engine.continuation.journal import CannotContinue, Journal, current
from draftgate.messages.continuation import ROUTES, Position, Resumption

logger = logging.getLogger("vllm.draftgate")

_DIFFERS = "its events would now differ, as they do with another name or context of the model"


def with_journals(app: ASGIApp, weights: str | None) -> ASGIApp:
    """With no digest of the `weights`, no stream is continued."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") not in ROUTES:
            return await app(scope, receive, send)
        notes = None
        if resumption := Resumption.of(scope):
            notes, receive = await resumption.read_notes(scope, receive)
        elif weights is None:
            return await app(scope, receive, send)
        try:
            if weights is None:
                raise CannotContinue("this engine continues no stream")
            await _serve(app, scope, receive, send, Journal(weights, notes), resumption)
        except CannotContinue as error:
            logger.warning("A stream is not continued: %s", error)
            refusal = {"error": {"message": str(error), "code": "cannot_continue"}}
            await JSONResponse(refusal, 409)(scope, receive, send)

    return call


async def _serve(
    app: ASGIApp,
    scope: Scope,
    receive: Receive,
    send: Send,
    journal: Journal,
    resumption: Resumption | None,
) -> None:
    send = _with_notes(send, journal)
    replay = _Replay(send, resumption.position) if resumption else None
    token = current.set(journal)
    try:
        await app(scope, receive, replay or send)
    except Exception as error:
        if not replay or replay.has_caught_up:
            raise
        if not (isinstance(error, CannotContinue) or isinstance(error.__context__, CannotContinue)):
            logger.exception("The replay of a stream failed")
    finally:
        current.reset(token)
    if replay and not replay.has_caught_up:
        raise CannotContinue(journal.refusal or replay.failure)


def _with_notes(send: Send, journal: Journal) -> Send:
    streams = False

    # No coroutine of its own, which every token would pay for.
    def send_with_notes(message: Message) -> Awaitable[None]:
        nonlocal streams
        if streams:
            if body := message.get("body"):
                message["body"] = journal.take() + body
        elif message["type"] == "http.response.start":
            streams = _is_stream(message)
        return send(message)

    return send_with_notes


class _Replay:
    """Sends nothing, not even the status, until the stream has come to where its client is."""

    def __init__(self, send: Send, goal: Position) -> None:
        self.has_caught_up = False
        self.failure = _DIFFERS
        self._send, self._goal, self._position = send, goal, Position()
        self._start: Message = {}

    async def __call__(self, message: Message) -> None:
        if self.has_caught_up:
            return await self._send(message)
        if message["type"] == "http.response.start":
            self._start = message
            if not _is_stream(message):
                self.failure = f"the request is now answered with status {message['status']}"
                raise CannotContinue
            return None
        rest = message.get("body", b"")
        while rest and self._position.events < self._goal.events:
            event, end, rest = rest.partition(b"\n\n")
            self._position.advance(event + end)
        if self._position.events < self._goal.events:
            return None
        if self._position != self._goal:
            raise CannotContinue
        self.has_caught_up = True
        await self._send(self._start)
        return await self._send({**message, "body": rest})


def _is_stream(start: Message) -> bool:
    kind = dict(start.get("headers", ())).get(b"content-type", b"")
    return bool(kind.startswith(b"text/event-stream"))
