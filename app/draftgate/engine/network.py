"""Keeps the ports that vLLM opens between nodes on the address that the nodes use."""

import functools
import os
import socket
from collections.abc import MutableMapping
from types import ModuleType
from typing import Any


def choose_address(master: str, environ: MutableMapping[str, str]) -> None:
    """The user's own settings win."""
    from draftgate.host.addresses import address_towards, interface_of  # Slow, and seldom needed.

    if not environ.get("VLLM_HOST_IP"):
        environ["VLLM_HOST_IP"] = address_towards(master)
    if interface := interface_of(environ["VLLM_HOST_IP"]):
        environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def bind_store(module: ModuleType) -> None:
    """torch's store listens on every interface, unless it is given a socket."""
    make = module.TCPStore

    @functools.wraps(make, updated=())
    def make_bound(**options: Any) -> Any:
        if options.get("is_master"):
            options["master_listen_fd"] = _listener(options["host_name"], options["port"])
        return make(**options)

    module.TCPStore = make_bound  # type: ignore[attr-defined]


@functools.cache
def _listener(host: str, port: int) -> int:
    """Stores on one port share their server, which owns the descriptor."""
    try:
        return _listen(host, port)
    except OSError:
        # That name may be no address of this node's, as behind a Service or a NAT.
        return _listen(os.environ.get("VLLM_HOST_IP") or host, port)


def _listen(host: str, port: int) -> int:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family).detach()
