"""The connection between two nodes' supervisors: a message a line, signed with their shared key."""

import asyncio
import contextlib
import hmac
import itertools
import secrets
from collections.abc import AsyncIterator
from typing import TypeVar

from draftgate.config.keys import PEER
from draftgate.messages.launch import Message

BEAT_SECONDS = 0.5
LONGEST_LINE = 2**20

Expected = TypeVar("Expected", bound=Message)


class LinkLost(Exception):
    pass


class Link:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence: float, key: bytes
    ) -> None:
        self._reader, self._writer, self._silence, self._key = reader, writer, silence, key
        self._own, self._theirs = secrets.token_hex(16).encode(), b""
        self._sent, self._received = itertools.count(), itertools.count()

    @classmethod
    async def connect(cls, host: str, port: int, silence: float, key: bytes) -> "Link":
        async with _within(silence):
            link = cls(*await asyncio.open_connection(host, port, limit=LONGEST_LINE), silence, key)
        with contextlib.ExitStack() as on_error:
            on_error.callback(link.close)
            await link.greet()
            on_error.pop_all()
        return link

    async def greet(self) -> None:
        """Each side gives a random word, so that no recorded message is of use later."""
        await self._write(self._own)
        self._theirs = await self._read()

    async def send(self, message: Message) -> None:
        text = message.model_dump_json().encode()
        await self._write(self._sign(self._own, self._theirs, next(self._sent), text) + b" " + text)

    async def receive(self, kind: type[Expected]) -> Expected:
        signature, _, text = (await self._read()).partition(b" ")
        if not hmac.compare_digest(
            signature, self._sign(self._theirs, self._own, next(self._received), text)
        ):
            await self._write(b"refused")  # Which the other side then finds unsigned too.
            raise LinkLost(f"it has another {PEER}, or is no draftgate of this version")
        try:
            return kind.model_validate_json(text)
        except ValueError as error:
            raise LinkLost("what answers there is no draftgate of this version") from error

    def close(self) -> None:
        self._writer.close()

    def _sign(self, sender: bytes, receiver: bytes, number: int, text: bytes) -> bytes:
        signed = b"%s\n%s\n%d\n%s" % (sender, receiver, number, text)
        return hmac.new(self._key, signed, "sha256").hexdigest().encode()

    async def _write(self, line: bytes) -> None:
        async with _within(self._silence):
            if self._writer.is_closing():
                raise LinkLost("it closed the connection")
            self._writer.write(line + b"\n")
            await self._writer.drain()

    async def _read(self) -> bytes:
        async with _within(self._silence):
            if not (line := await self._reader.readline()):
                raise LinkLost("it closed the connection")
        return line.rstrip(b"\n")


@contextlib.asynccontextmanager
async def _within(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError as error:
        raise LinkLost(f"it was silent for {seconds:g} s") from error
    except (OSError, ValueError) as error:
        raise LinkLost(getattr(error, "strerror", None) or str(error)) from error
