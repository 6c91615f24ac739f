"""What the gateway and an engine tell each other about tenants."""

import re
from typing import NamedTuple

HEADER_PREFIX = b"x-draftgate-"
"""No client's header with this prefix reaches an engine."""
TENANT_HEADER = "x-draftgate-tenant"
APART_HEADER = "x-draftgate-apart"
"""Present once the server has several tenants: `all`, or `but-caches` where they share those."""
USAGE_HEADER = b"x-draftgate-usage"
USAGE_COMMENT = b": draftgate-usage "
"""Begins the last line of a stream. The gateway takes it out, as it does the header."""

_TAG = re.compile(r"tenant-([0-9a-f]{16})-")


class Usage(NamedTuple):
    prompt_tokens: int = 0
    output_tokens: int = 0

    def __bytes__(self) -> bytes:
        return b"%d %d" % self

    @classmethod
    def parse(cls, text: bytes) -> "Usage":
        return cls(*map(int, text.split()))


def stored_id(tenant: str, response_id: str) -> str:
    """No tenant's name holds a space."""
    return f"{tenant} {response_id}"


def tagged(tag: str, request_id: str) -> str:
    """An id is all that reaches both vLLM's scheduler and its workers, of any kind of request."""
    return f"tenant-{tag}-{request_id}"


def tag_in(request_id: str) -> str | None:
    """None while the server has one tenant."""
    return found[1] if (found := _TAG.search(request_id)) else None
