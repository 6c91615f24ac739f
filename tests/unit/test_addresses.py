"""Which addresses are public. The ranges are from IANA's special-purpose registries."""

import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.host.addresses import address_towards, interface_of, is_public

V4 = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
    192.0.2.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3"""
V6 = "::/96 fc00::/7 fe80::/10 fec0::/10 ff00::/8 2001:db8::/32 2001::/32 64:ff9b:1::/48 100::/64"


def addresses(ranges):
    return st.one_of(st.ip_addresses(network=each) for each in ranges.split())


def as_v6(address):
    """Mapped, translated and tunnelled."""
    tunnelled = ipaddress.IPv6Address(0x2002 << 112 | int(address) << 80)
    return [f"::ffff:{address}", f"64:ff9b::{address}", str(tunnelled)]


@given(addresses(V4), addresses(V6))
def test_no_special_address_is_public_however_it_is_written(old, new):
    assert [each for each in (str(old), *as_v6(old), str(new)) if is_public(each)] == []


@given(addresses("8.0.0.0/8 172.32.0.0/11 100.128.0.0/9"), addresses("2600::/12 2a00::/12"))
def test_the_others_are(old, new):
    assert all(map(is_public, (str(old), *as_v6(old), str(new))))


@pytest.mark.parametrize("text", ["", "localhost", "2130706433", "0x7f.1", "fe80::1%eth0"])
def test_what_is_no_plain_address_is_not(text):
    assert not is_public(text)


def test_the_way_to_loopback_is_loopback():
    assert (address_towards("127.0.0.1"), interface_of("127.0.0.1")) == ("127.0.0.1", "lo")
