"""Lets vLLM fetch a request's media from public addresses only."""

import asyncio
import socket
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import aiohttp
from vllm.connections import HTTPConnection, global_http_connection
from vllm.exceptions import VLLMValidationError

from draftgate.host.addresses import is_public

_unchecked: ContextVar[bool] = ContextVar("unchecked", default=False)
"""Whether the next connection may go anywhere: to a host that is listed, or to a proxy."""


def restrict_media(allowed: Collection[str]) -> None:
    """`allowed` are the hosts that may be private."""
    shared, threads = _Guarded(allowed), ThreadPoolExecutor(thread_name_prefix="media")

    async def fetch_once(*args: Any, **kwargs: Any) -> Any:
        connection = _Guarded(allowed)
        async with await connection.get_async_client():
            return await connection.async_get_bytes(*args, **kwargs)

    def get_bytes(*args: Any, **kwargs: Any) -> Any:
        """vLLM's blocking client goes through the same checks."""
        return threads.submit(asyncio.run, fetch_once(*args, **kwargs)).result()

    for name, own in (("async_get_bytes", shared.async_get_bytes), ("get_bytes", get_bytes)):
        getattr(global_http_connection, name)
        setattr(global_http_connection, name, own)


class _Guarded(HTTPConnection):  # type: ignore[misc]
    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__()
        self._allowed = {host.lower().strip("[]") for host in allowed}
        self._session: aiohttp.ClientSession | None = None

    async def get_async_client(self) -> aiohttp.ClientSession:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=_checked_socket),
            middlewares=[self._check_hop],
            # Or one client's fetch would carry the cookies that another's was given.
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=True,
        )
        return self._session

    async def _check_hop(self, request: aiohttp.ClientRequest, send: Any) -> Any:
        """For the URL, and for each redirect."""
        host = request.url.host or ""
        is_listed = host.lower() in self._allowed
        if request.proxy and not is_listed:
            # The proxy makes the connection, so this is the nearest that can be known.
            try:
                found = await asyncio.get_running_loop().getaddrinfo(host, None)
            except OSError:
                raise _refusal() from None
            if not all(is_public(str(each[4][0])) for each in found):
                raise _refusal()
        token = _unchecked.set(is_listed or bool(request.proxy))
        try:
            return await send(request)
        finally:
            _unchecked.reset(token)


def _checked_socket(address: Any) -> socket.socket:
    """The very address that is connected to, whatever the name resolved to a moment before."""
    family, kind, protocol, _, (host, *_) = address
    if not (_unchecked.get() or is_public(host)):
        raise _refusal()
    return socket.socket(family, kind, protocol)


def _refusal() -> Exception:
    error: Exception = VLLMValidationError(
        "Media is fetched from public addresses only, and this URL leads to none. Send the media "
        "as a data: URL, or have the operator list its host in allowed_media_domains."
    )
    return error
