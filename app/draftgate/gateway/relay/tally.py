"""Counts of the relayed requests."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from draftgate.gateway.errors import ApiError
from draftgate.gateway.http.caller import Caller


class Tally:
    def __init__(self) -> None:
        self.ended: Counter[tuple[str, str, int]] = Counter()
        """By model, route and status."""
        self.by_tenant: Counter[tuple[str, str, int]] = Counter()
        """By tenant, model and status."""
        self.in_flight: Counter[str] = Counter()

    @contextlib.contextmanager
    def admitted(self, caller: Caller) -> Iterator[None]:
        if (most := caller.rules.max_requests) and self.in_flight[caller.tenant] >= most:
            message = (
                f"Your tenant has {most} requests under way, its max_requests. Try again shortly."
            )
            raise ApiError(429, "too_many_requests", message, headers={"Retry-After": "1"})
        self.in_flight[caller.tenant] += 1
        try:
            yield
        finally:
            self.in_flight[caller.tenant] -= 1

    def note(self, tenant: str, model: str, route: str, status: int) -> None:
        self.ended[model, route, status] += 1
        if tenant:
            self.by_tenant[tenant, model, status] += 1
