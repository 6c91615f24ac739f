"""Whose request is being worked on. The gateway says so in headers, on every route."""

import functools
import hashlib
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(slots=True)
class Visit:
    """One HTTP request."""

    tenant: str
    is_apart: bool
    shares_caches: bool
    prompt_tokens: int = 0
    output_tokens: int = 0
    counted_prompts: set[str] = field(default_factory=set)
    """The ids of its requests that an earlier engine has counted."""
    beams: set[int] = field(default_factory=set)
    """Hashes of the tokens of each step of a beam search so far."""

    @property
    def tag(self) -> str:
        return _tag(self.tenant)

    @property
    def has_own_caches(self) -> bool:
        return self.is_apart and not self.shares_caches


visit: ContextVar[Visit | None] = ContextVar("visit", default=None)


@functools.cache
def _tag(tenant: str) -> str:
    return hashlib.sha256(tenant.encode()).hexdigest()[:16]
