"""The connection between two nodes' supervisors: a message a line."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TypeVar

from draftgate.messages.launch import Message

BEAT_SECONDS = 0.5
LONGEST_LINE = 2**20

Expected = TypeVar("Expected", bound=Message)


class LinkLost(Exception):
    pass


class Link:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence: float
    ) -> None:
        self._reader, self._writer, self._silence = reader, writer, silence

    @classmethod
    async def connect(cls, host: str, port: int, silence: float) -> "Link":
        async with _within(silence):
            return cls(*await asyncio.open_connection(host, port, limit=LONGEST_LINE), silence)

    async def send(self, message: Message) -> None:
        async with _within(self._silence):
            if self._writer.is_closing():
                raise LinkLost("it closed the connection")
            self._writer.write(message.model_dump_json().encode() + b"\n")
            await self._writer.drain()

    async def receive(self, kind: type[Expected]) -> Expected:
        async with _within(self._silence):
            if not (line := await self._reader.readline()):
                raise LinkLost("it closed the connection")
        try:
            return kind.model_validate_json(line)
        except ValueError as error:
            raise LinkLost("what answers there is no draftgate of this version") from error

    def close(self) -> None:
        self._writer.close()


@contextlib.asynccontextmanager
async def _within(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError as error:
        raise LinkLost(f"it was silent for {seconds:g} s") from error
    except (OSError, ValueError) as error:
        raise LinkLost(getattr(error, "strerror", None) or str(error)) from error
