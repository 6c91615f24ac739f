"""What an engine prints. It passes through the gateway, so that a full disk cannot fail it."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from draftgate.outlet import Outlet, dropped_lines
from draftgate.supervisor import logs
from draftgate.supervisor.echo import Echo

_KEPT_BYTES = 2**18


class EngineOutput:
    """Copied to the log file if there is one. Its end stays in memory, to explain a failure."""

    def __init__(
        self, file: Path | None, echo: Echo | None = None, max_bytes: int | None = None
    ) -> None:
        self.size = 0
        self._file, self._echo, self._max_bytes = file, echo, max_bytes
        self._end = bytearray()
        self._pipe: int | None = None
        self._outlet: Outlet | None = None

    @contextlib.contextmanager
    def pipe(self) -> Iterator[int]:
        """The descriptor to start the engine with."""
        self._pipe, theirs = os.pipe()
        try:
            os.set_blocking(self._pipe, False)
            asyncio.get_running_loop().add_reader(self._pipe, self._read)
            with contextlib.suppress(OSError):
                if self._file:
                    limit = self._max_bytes
                    rotate = partial(logs.rotated, self._file, limit) if limit else None
                    self._outlet = Outlet(logs.open_log(self._file), str(self._file), rotate)
            yield theirs
        finally:
            os.close(theirs)

    def lines(self, since: int = 0) -> list[str]:
        """The last ones, up to this moment, that came after `size` was `since`."""
        self._read()
        return logs.plain_lines(bytes(self._end[max(0, len(self._end) - (self.size - since)) :]))

    async def close(self) -> None:
        self._read()
        self._close_pipe()
        if self._echo:
            self._echo.feed(b"")
        if self._outlet:
            self._outlet.close()
            await asyncio.to_thread(self._outlet.flush)

    def _read(self) -> None:
        if self._pipe is None:
            return
        try:
            data = os.read(self._pipe, _KEPT_BYTES)  # More than a pipe holds.
        except BlockingIOError:
            return
        if not data:
            self._close_pipe()
            return
        self.size += len(data)
        self._end += data
        del self._end[:-_KEPT_BYTES]
        if self._echo:
            self._echo.feed(data)
        if self._outlet:
            self._outlet.put(data, "engine")
        else:
            dropped_lines["engine"] += data.count(b"\n")

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            asyncio.get_running_loop().remove_reader(self._pipe)
            os.close(self._pipe)
            self._pipe = None
