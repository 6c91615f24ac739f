"""The way to an engine's socket, which stays open when a tidy-up removes the socket's file."""

import contextlib
import os
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

from draftgate.descriptors import shortage


class EngineSocket:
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
    def __init__(self, socket: EngineSocket) -> None:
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
