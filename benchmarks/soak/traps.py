"""A vLLM `--middleware` that does on request what a tiny model never would."""

import asyncio
import contextlib

import psutil
from starlette.types import ASGIApp, Message, Receive, Scope, Send

POISON = "this request kills the engine"
"""In a body, since that is how the gateway knows a request again."""
WAIT = "x-soak-wait"
"""A header: seconds to add to an answer."""
PAD = "x-soak-pad"
"""A header: bytes to add to a whole answer."""


class Traps:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        if seconds := float(headers.get(WAIT.encode(), 0)):
            await asyncio.sleep(seconds)
        padding = int(headers.get(PAD.encode(), 0))

        async def receive_or_die() -> Message:
            message = await receive()
            if POISON.encode() in message.get("body", b"")[:1000]:
                _kill_engine_core()
            return message

        async def send_padded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    (name, b"%d" % (int(value) + padding) if name == b"content-length" else value)
                    for name, value in message["headers"]
                ]
            elif not message.get("more_body"):
                message["body"] += b" " * padding
            await send(message)

        await self._app(scope, receive_or_die, send_padded if padding else send)


def _kill_engine_core() -> None:
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "EngineCor" in child.name():
                child.kill()
