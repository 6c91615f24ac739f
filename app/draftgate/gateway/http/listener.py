"""The listening socket and its TLS."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import resource
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

from draftgate.config.schema import Server
from draftgate.errors import ConfigError, DraftgateError

log = logging.getLogger(__name__)

BACKLOG = 4096
_TLS_POLL_SECONDS = 2


@contextlib.contextmanager
def listen(settings: Server) -> Iterator[socket.socket]:
    raise_descriptor_limit()
    where = settings.uds or f"{settings.host}:{settings.port}"
    try:
        sock = _bind_unix(Path(settings.uds)) if settings.uds else _bind_tcp(settings)
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        remedy = (
            "Stop what uses it, or pick another --port" if in_use else "Check --host and --port"
        )
        raise DraftgateError(f"cannot listen on {where}: {error.strerror}. {remedy}") from error
    try:
        yield sock
    finally:
        sock.close()
        if settings.uds:
            Path(settings.uds).unlink(missing_ok=True)


def url(sock: socket.socket, settings: Server) -> str:
    """Where a client on this host reaches the server."""
    scheme = "https" if settings.ssl_certfile else "http"
    if settings.uds:
        return f"{scheme}://localhost"
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def is_local(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX or ipaddress.ip_address(sock.getsockname()[0]).is_loopback


def tls_context(settings: Server) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    try:
        _load_files(context, settings)
        if settings.ssl_ciphers:
            context.set_ciphers(settings.ssl_ciphers)
    except OSError as error:
        raise ConfigError(
            f"cannot set up TLS from {', '.join(_files(settings))}: {error}. "
            "Check the paths, that the files are PEM, and that key and certificate belong together"
        ) from error
    return context


async def refresh_tls(context: ssl.SSLContext, settings: Server) -> None:
    """Reload the files whenever they change."""
    loaded = None
    while True:
        try:
            if (changed := [Path(f).stat().st_mtime_ns for f in _files(settings)]) != loaded:
                loaded = changed
                # A half-written pair must not spoil the context in use.
                _load_files(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), settings)
                _load_files(context, settings)
        except OSError as error:
            log.warning("TLS files not reloaded: %s", error)
        await asyncio.sleep(_TLS_POLL_SECONDS)


def _files(settings: Server) -> list[str]:
    return list(filter(None, [settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs]))


def _load_files(context: ssl.SSLContext, settings: Server) -> None:
    assert settings.ssl_certfile
    context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
    if settings.ssl_ca_certs:
        context.load_verify_locations(settings.ssl_ca_certs)


def _bind_tcp(settings: Server) -> socket.socket:
    host = settings.host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host, settings.port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
    )


def _bind_unix(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # Left by a server that was killed.
    return socket.create_server(str(path), family=socket.AF_UNIX, backlog=BACKLOG)


def raise_descriptor_limit() -> None:
    """Each stream takes two descriptors, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
