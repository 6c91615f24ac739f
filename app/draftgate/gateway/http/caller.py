"""Who has sent a request, and what exists for them."""

import hmac
from dataclasses import dataclass

from starlette.types import Scope

from draftgate.config.schema import Tenant

PEER_HEADER = b"x-draftgate-peer"
_UNRESTRICTED = Tenant()


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str = ""
    """Empty on a server with no API keys, for the admin, and for a caller with no key."""
    rules: Tenant = _UNRESTRICTED
    is_admin: bool = False
    is_stranger: bool = False
    """The server has API keys, and this request has no valid key."""
    is_peer: bool = False
    """Another replica has handed the request on, and has named its tenant."""

    def sees(self, model: str) -> bool:
        return not self.is_stranger and (self.rules.models is None or model in self.rules.models)

    @property
    def sees_all(self) -> bool:
        return not self.is_stranger and self.rules.models is None


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope["state"]["caller"]
    return caller


def peer_token(peer_key: bytes) -> bytes:
    """What a replica shows. It is not the key itself, which also lets a node join a group."""
    return hmac.new(peer_key, b"failover", "sha256").hexdigest().encode()
