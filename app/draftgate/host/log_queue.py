"""Writing logs without ever waiting for them: what cannot be written is dropped and counted."""

import atexit
import collections
import contextlib
import io
import logging
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)

dropped_lines = collections.Counter({"stdout": 0, "stderr": 0, "engine": 0})

_ROOM = 2**20
# How long an exit waits for a reader to take the last lines.
_PATIENCE = 2


class LogQueue:
    """A bounded queue, and a thread that empties it into a descriptor, which it owns.

    The descriptor cannot simply be made non-blocking: other processes share that flag.
    """

    def __init__(
        self, descriptor: int, name: str, rotate: Callable[[int], int] | None = None
    ) -> None:
        """`rotate` gets the descriptor after a whole line, and gives the one to go on with."""
        self._descriptor, self._name, self._rotate = descriptor, name, rotate
        self._queue: collections.deque[tuple[bytes, str]] = collections.deque()
        self._queued_bytes = 0
        self._lost = 0
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def put(self, data: bytes, source: str) -> None:
        """`source` is the key in `dropped_lines`."""
        with self._changed:
            if self._queued_bytes < _ROOM:
                self._queue.append((data, source))
                self._queued_bytes += len(data)
                self._changed.notify_all()
                return
        self._drop(data, source, "they are not read as fast as they come. Check what reads them")

    def flush(self, patience: float = _PATIENCE) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queued_bytes, patience)

    def close(self) -> None:
        """Once the queue is empty. It does not wait for that."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while entry := self._next():
            data, source = entry
            written = self._write(data, source)
            if self._rotate and data.endswith(b"\n"):
                self._descriptor = self._rotate(self._descriptor)
            with self._changed:
                lost = self._lost if written and not self._queue else 0
                self._lost -= lost
            if lost:
                log.warning("%s takes log lines again. %d were dropped", self._name, lost)
            with self._changed:
                self._queued_bytes -= len(data)
                self._changed.notify_all()
        with contextlib.suppress(OSError):
            os.close(self._descriptor)

    def _next(self) -> tuple[bytes, str] | None:
        """One source's waiting lines together: after each write, this thread waits for the GIL."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if not self._queue:
                return None
            source, parts = self._queue[0][1], []
            while self._queue and self._queue[0][1] == source:
                parts.append(self._queue.popleft()[0])
        return b"".join(parts), source

    def _write(self, data: bytes, source: str) -> bool:
        try:
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    writable = select.poll()
                    writable.register(self._descriptor, select.POLLOUT)
                    writable.poll()
        except OSError as error:
            self._drop(
                data, source, f"{error.strerror}. Check its reader, or make room on its disk"
            )
        return not data

    def _drop(self, data: bytes, source: str, why: str) -> None:
        lines = data.count(b"\n")
        with self._changed:
            dropped_lines[source] += lines
            first, self._lost = lines and not self._lost, self._lost + lines
        if first:
            log.warning("Log lines for %s are dropped, and serving goes on: %s", self._name, why)


class _Stream(io.RawIOBase):
    def __init__(self, target: LogQueue, name: str, descriptor: int) -> None:
        self._queue, self.name, self._descriptor = target, name, descriptor

    def write(self, data: Any) -> int:
        self._queue.put(bytes(data), self.name)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)


def unblock_standard_streams() -> None:
    """For the rest of the process, so that a last message and the exit cannot hang either."""
    outlets: dict[tuple[int, int], LogQueue] = {}
    for name, title in (("stderr", "standard error"), ("stdout", "standard output")):
        stream = getattr(sys, name)
        try:
            descriptor = stream.fileno()
            status = os.fstat(descriptor)
        except (AttributeError, OSError, ValueError):
            continue  # Closed, or no file at all.
        # Two streams into one file share a queue, which keeps their lines whole and in order.
        if (file := (status.st_dev, status.st_ino)) not in outlets:
            outlets[file] = LogQueue(descriptor, title)
            atexit.register(outlets[file].flush)
        raw = _Stream(outlets[file], name, descriptor)
        text = io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)
        setattr(sys, name, text)
