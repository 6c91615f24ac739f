"""Network addresses: which are public, and which of this host's leads to another."""

import ipaddress
import socket

import psutil

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
# Older Pythons take the first two for global. The last is Azure's own service on each host.
_ALSO_PRIVATE = tuple(
    map(ipaddress.ip_network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16"))
)


def is_public(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if not (inner := address.ipv4_mapped or address.sixtofour or translated):
            return address in _GLOBAL_UNICAST and address.is_global and not address.teredo
        address = inner
    listed = any(address in network for network in _ALSO_PRIVATE)
    return address.is_global and not address.is_multicast and not listed


def address_towards(host: str) -> str:
    """Nothing is sent."""
    family, kind, _, _, remote = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(remote)
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)
