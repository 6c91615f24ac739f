"""Handing a request on to another replica, through the one URL that leads to any of them."""

import itertools
import logging
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from starlette.datastructures import Headers

from draftgate.gateway.http.caller import PEER_HEADER, peer_token
from draftgate.gateway.relay.failures import not_taken
from draftgate.supervisor.admission.gate import Gate
from draftgate.supervisor.admission.ticket import Ticket
from draftgate.supervisor.engine.process import EngineProcess

log = logging.getLogger(__name__)

_WEIGHTS, _CONTEXT = "x-draftgate-weights", "x-draftgate-context"
"""What the request's model was here. A replica refuses it if it would answer otherwise."""

# The URL may lead back here, or to another replica that cannot serve, so the first tries are quick.
_QUICK_TRIES, _QUICK_PAUSE, _LONGEST_PAUSE = 12, 0.02, 30.0
_CONNECT_SECONDS = 1.0
_COMPLAINTS_EVERY = 60
# A replica whose node has gone says nothing. TCP then finds out in 25 s.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


def require_equal(headers: Headers, engine: EngineProcess, adapter: str | None) -> None:
    """For a request that another replica offers."""
    if headers.get(_WEIGHTS) != _weights_of(engine, adapter):
        raise not_taken("it serves other weights under that name")
    theirs, own = headers.get(_CONTEXT, ""), engine.client.abilities.max_model_len
    if not (theirs.isdecimal() and int(theirs) <= own):
        raise not_taken(f"its max_model_len is shorter, at {own}")


def _weights_of(engine: EngineProcess, adapter: str | None) -> str:
    stats, own = engine.client.stats.value, engine.client.abilities.weights
    return f"{own} {stats.adapters.get(adapter) if stats else None}" if adapter else own


class Replicas:
    def __init__(self, peer_key: bytes) -> None:
        self.header = PEER_HEADER.decode(), peer_token(peer_key).decode()
        self._session: aiohttp.ClientSession | None = None
        self._quiet_until = 0.0

    @property
    def session(self) -> aiohttp.ClientSession:
        # A Service chooses a replica for each connection, so none is used twice.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        )
        return self._session

    def complain(self, url: str, cause: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _COMPLAINTS_EVERY
            log.warning("No replica at %s takes a request, so it stays here: %s", url, cause)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


def _socket(address: Any) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def _pauses() -> Iterator[float]:
    yield 0.0
    yield from itertools.repeat(_QUICK_PAUSE, _QUICK_TRIES - 1)
    pause = _QUICK_PAUSE
    while True:
        yield (pause := min(2 * pause, _LONGEST_PAUSE))


@dataclass
class Failover:
    """One request's offers to the other replicas. They end once one has taken it."""

    replicas: Replicas
    url: str
    adapter: str | None
    is_taken: bool = False
    _tries: int = 0
    _pauses: Iterator[float] = field(default_factory=_pauses)

    def may_offer(self, gate: Gate, ticket: Ticket) -> bool:
        """Not before the weights are known, and not a request that may be what kills engines."""
        return not self.is_taken and gate.last_engine is not None and ticket.failures < 2

    def headers(self, gate: Gate) -> list[tuple[str, str]]:
        engine = gate.last_engine
        assert engine
        return [
            self.replicas.header,
            (_WEIGHTS, _weights_of(engine, self.adapter)),
            (_CONTEXT, str(engine.client.abilities.max_model_len)),
        ]

    def note_refusal(self, cause: str) -> None:
        if self.is_taken or self._tries == _QUICK_TRIES:
            self.replicas.complain(self.url, cause)

    def next_pause(self) -> float:
        """How long to wait for the model here before the next offer."""
        self._tries += 1
        return next(self._pauses)

    @property
    def is_hopeful(self) -> bool:
        """Whether a request that cannot wait here is worth another offer."""
        return not self.is_taken and self._tries <= _QUICK_TRIES

    def start_over(self) -> None:
        self._tries, self._pauses = 0, _pauses()
