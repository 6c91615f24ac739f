"""What an engine prints. It passes through the gateway, so that a full disk cannot fail it."""

import asyncio
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from draftgate.host.log_queue import LogQueue, dropped_lines
from draftgate.processes import log_files

_LONGEST_LINE = 2**20
_COLOUR = r"(?:\x1b\[[\d;]*m)*"
# vLLM puts its process's name even before a line of JSON.
_JSON_LINE = re.compile(rf"(?:{_COLOUR}\((\w+) pid=\d+\){_COLOUR} )?(\{{.*\}})")

_KEPT_BYTES = 2**18


def echo_is_wanted(setting: str) -> bool:
    return setting == "stderr" or (setting == "auto" and not (sys.stderr and sys.stderr.isatty()))


class Echo:
    def __init__(self, model: str) -> None:
        self._model = model
        self._pending = b""

    def feed(self, data: bytes) -> None:
        """Empty data ends the last line."""
        *lines, self._pending = (self._pending + data).split(b"\n")
        if not data or len(self._pending) > _LONGEST_LINE:
            lines, self._pending = [*lines, self._pending], b""
        # Of a progress bar, only the last state.
        texts = (line.rstrip().rpartition(b"\r")[2].decode(errors="replace") for line in lines)
        print("".join(f"{self._named(text)}\n" for text in texts if text), end="", file=sys.stderr)

    def _named(self, line: str) -> str:
        if found := _JSON_LINE.fullmatch(line):
            with contextlib.suppress(ValueError, RecursionError):
                origin = {"process_name": found[1]} if found[1] else {}
                return json.dumps({**origin, **json.loads(found[2]), "model_name": self._model})
        return f"[{self._model}] {line}"


class EngineOutput:
    """Copied to the log file if there is one. Its end stays in memory, to explain a failure."""

    def __init__(self, file: Path | None, echo: Echo | None, max_bytes: int | None) -> None:
        self.size = 0
        self._file, self._echo, self._max_bytes = file, echo, max_bytes
        self._end = bytearray()
        self._pipe: int | None = None
        self._queue: LogQueue | None = None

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
                    rotate = partial(log_files.rotated, self._file, limit) if limit else None
                    self._queue = LogQueue(log_files.open_log(self._file), str(self._file), rotate)
            yield theirs
        finally:
            os.close(theirs)

    def lines(self, since: int) -> list[str]:
        """The last ones, up to this moment, that came after `size` was `since`."""
        self._read()
        return log_files.plain_lines(
            bytes(self._end[max(0, len(self._end) - (self.size - since)) :])
        )

    async def close(self) -> None:
        self._read()
        self._close_pipe()
        if self._echo:
            self._echo.feed(b"")
        if self._queue:
            self._queue.close()
            await asyncio.to_thread(self._queue.flush)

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
        if self._queue:
            self._queue.put(data, "engine")
        else:
            dropped_lines["engine"] += data.count(b"\n")

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            asyncio.get_running_loop().remove_reader(self._pipe)
            os.close(self._pipe)
            self._pipe = None
