"""Accepting connections. The event loop's own server resets them when descriptors run out."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Callable

from draftgate.descriptors import shortage

log = logging.getLogger(__name__)

# Kept back, so that in a shortage probes are still answered, and requests get their 503.
_SPARE_DESCRIPTORS = 8
_AT_A_TIME = 128
_PAUSE_SECONDS = 0.05


class Acceptor:
    def __init__(
        self,
        sock: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._sock, self._protocol, self._tls = sock, protocol, tls
        self._loop = asyncio.get_running_loop()
        self._spares: list[int] = []
        self._connecting: set[asyncio.Task[None]] = set()
        self._paused: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        self._keep_spares()
        self._resume()

    def close(self) -> None:
        if self._paused:
            self._paused.cancel()
        self._loop.remove_reader(self._sock.fileno())
        self._sock.close()
        for task in self._connecting:
            task.cancel()
        while self._spares:
            os.close(self._spares.pop())

    def _resume(self) -> None:
        self._loop.add_reader(self._sock.fileno(), self._accept)

    def _pause(self) -> None:
        """Clients wait in the kernel's backlog meanwhile."""
        self._loop.remove_reader(self._sock.fileno())
        self._paused = self._loop.call_later(_PAUSE_SECONDS, self._resume)

    def _accept(self) -> None:
        for _ in range(_AT_A_TIME):
            try:
                connection, _ = self._sock.accept()
            except BlockingIOError:
                break
            except ConnectionAbortedError:
                continue
            except OSError as error:
                if not shortage.note(error):
                    log.warning("A connection could not be accepted: %s", error)
                elif self._spares:
                    os.close(self._spares.pop())
                    continue
                self._pause()
                break
            task = self._loop.create_task(self._connect(connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)
        self._keep_spares()

    def _keep_spares(self) -> None:
        with contextlib.suppress(OSError):
            while len(self._spares) < _SPARE_DESCRIPTORS:
                self._spares.append(os.open(os.devnull, os.O_RDONLY))

    async def _connect(self, connection: socket.socket) -> None:
        try:
            if connection.family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)
        except OSError:  # The client has left, or its TLS handshake failed.
            connection.close()
