"""Calls to an engine, over a socket that stays open when a tidy-up removes its file."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

from draftgate.errors import DraftgateError
from draftgate.host.shortages import shortage
from draftgate.messages.launch import (
    ABILITIES_ROUTE,
    LENGTH_ROUTE,
    NAMES_ROUTE,
    STATS_ROUTE,
    Abilities,
    EngineStats,
)
from draftgate.messages.updates import HEAD_ROUTE, HeadOrder, HeadReport
from draftgate.polling import Polled
from draftgate.speculation.setting import Length

_RETRY_SECONDS = 0.1


class EngineClient:
    def __init__(self, path: Path, name: str, on_stats: Callable[[EngineStats], None]) -> None:
        self.path = path
        self.abilities = Abilities(tasks=(), routes=frozenset())
        self.stats, self.metrics = Polled(self._read_stats), Polled(self._read_metrics)
        self._socket, self._on_stats = _Socket(path), on_stats
        self.session = self._socket.session()
        # Its own connection, so that the engine is still watched when no new one can be opened.
        self._watching = self._socket.session()
        self._names: tuple[str, ...] = (name,)
        self._names_sent: tuple[str, ...] = self._names
        self._naming = asyncio.Lock()

    async def connect(self) -> None:
        """Returns once the engine has loaded, and listens."""
        while not (self._socket.hold() and await self.stats.refresh(5)):
            await asyncio.sleep(_RETRY_SECONDS)
        async with self._watching.get(ABILITIES_ROUTE, raise_for_status=True) as response:
            self.abilities = Abilities.model_validate_json(await response.read())

    async def cards(self) -> dict[str, dict[str, Any]]:
        """vLLM's entries of `/v1/models`, by name."""
        async with self.session.get("/v1/models") as response:
            listed = (await response.json())["data"] if response.ok else []
        return {card["id"]: card for card in listed}

    async def answer_to(self, own: str, name: str, *, is_adapter: bool) -> None:
        """Makes `name` one of the base model's or not, and `own` the one in its answers.

        The engine learns names as they are used, so that changing them is the gateway's affair.
        """
        if self._names[0] != own or (name in self._names) == is_adapter:
            names = dict.fromkeys((own, *self._names, name))
            self._names = tuple(each for each in names if each != name or not is_adapter)
        while self._names_sent != self._names:
            async with self._naming:
                if self._names_sent != (names_now := self._names):
                    self._names_sent = ()
                    async with self.session.put(NAMES_ROUTE, json=names_now, raise_for_status=True):
                        self._names_sent = names_now

    async def set_length(self, length: Length) -> None:
        try:
            async with (
                asyncio.timeout(60),
                self.session.put(LENGTH_ROUTE, json={"length": length}) as response,
            ):
                if not response.ok:
                    raise DraftgateError((await response.json())["error"]["message"])
        except (aiohttp.ClientError, TimeoutError) as error:
            raise DraftgateError("the engine did not answer. Try again") from error
        await self.stats.refresh(5)

    async def order_head(self, order: HeadOrder) -> HeadReport:
        async with self.session.post(
            HEAD_ROUTE, json=order.model_dump(), raise_for_status=True
        ) as response:
            return HeadReport.model_validate_json(await response.read())

    async def close(self) -> None:
        self.stats.cancel()
        self.metrics.cancel()
        await self.session.close()
        await self._watching.close()
        self._socket.close()

    async def _read_stats(self) -> EngineStats:
        async with self._watching.get(STATS_ROUTE, raise_for_status=True) as response:
            stats = EngineStats.model_validate_json(await response.read())
        self._on_stats(stats)
        return stats

    async def _read_metrics(self) -> str:
        async with self.session.get("/metrics", raise_for_status=True) as response:
            return await response.text()


class _Socket:
    """Linux finds a listener by its inode, so a descriptor of the file serves as a second name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._held: int | None = None

    def hold(self) -> bool:
        """Says whether the engine has made its socket yet."""
        if self._held is None:
            with contextlib.suppress(OSError):
                self._held = os.open(self.path, getattr(os, "O_PATH", os.O_RDONLY))
        return self._held is not None or os.path.lexists(self.path)

    def address(self) -> str:
        if self._held is None:
            return str(self.path)
        # Once the folder is gone, anyone may put a socket of their own at that path.
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path.lstat(), os.fstat(self._held)):
                return str(self.path)
        return f"/proc/self/fd/{self._held}"

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            "http://engine",
            connector=_Connector(self),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        )

    def close(self) -> None:
        if self._held is not None:
            os.close(self._held)
            self._held = None


class _Connector(aiohttp.UnixConnector):
    def __init__(self, socket: _Socket) -> None:
        super().__init__(str(socket.path), limit=0)
        self._socket = socket

    async def _create_connection(self, *args: Any, **kwargs: Any) -> ResponseHandler:
        while True:
            tried = self._path = self._socket.address()
            try:
                return await super()._create_connection(*args, **kwargs)
            except aiohttp.ClientConnectorError as error:
                # The file may have gone between the look and the call.
                if shortage.note(error) or self._socket.address() == tried:
                    raise
