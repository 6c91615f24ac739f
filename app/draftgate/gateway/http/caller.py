"""Who has sent a request, and what exists for them."""

from dataclasses import dataclass

from starlette.types import Scope

from draftgate.config.schema import Tenant

_UNRESTRICTED = Tenant()


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str = ""
    """Empty on a server with no API keys, for the admin, and for a caller with no key."""
    rules: Tenant = _UNRESTRICTED
    is_admin: bool = False
    is_stranger: bool = False
    """The server has API keys, and this request has no valid key."""

    def sees(self, model: str) -> bool:
        return not self.is_stranger and (self.rules.models is None or model in self.rules.models)

    @property
    def sees_all(self) -> bool:
        return not self.is_stranger and self.rules.models is None


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope["state"]["caller"]
    return caller
