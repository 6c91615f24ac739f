"""Counts of the relayed requests."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from draftgate.gateway.errors import ApiError
from draftgate.gateway.http.caller import Caller
from draftgate.supervisor.fleet import Fleet


class Tally:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.ended: Counter[tuple[str, str, int]] = Counter()
        """By model, route and status."""
        self.by_tenant: Counter[tuple[str, str, int]] = Counter()
        """By tenant, model and status."""
        self.events: Counter[tuple[str, str]] = Counter()
        """By model, and by what `Exchange.on_event` is told."""
        self.in_flight: Counter[str] = Counter()

    def under_way(self, tenant: str) -> int:
        stores = (each.kept.responses for each in self._fleet.models.values())
        return self.in_flight[tenant] + sum(each.background.get(tenant, 0) for each in stores)

    @contextlib.contextmanager
    def admitted(self, caller: Caller, *, runs_model: bool) -> Iterator[None]:
        """Reading or cancelling a response works at the limit too."""
        most = caller.rules.max_requests
        if most and runs_model and self.under_way(caller.tenant) >= most:
            message = (
                f"Your tenant has {most} requests under way, its max_requests. Try again shortly."
            )
            raise ApiError(429, "too_many_requests", message, headers={"Retry-After": "1"})
        self.in_flight[caller.tenant] += runs_model
        try:
            yield
        finally:
            self.in_flight[caller.tenant] -= runs_model

    def note_event(self, model: str, event: str) -> None:
        self.events[model, event] += 1

    def note(self, tenant: str, model: str, route: str, status: int) -> None:
        self.ended[model, route, status] += 1
        if tenant:
            self.by_tenant[tenant, model, status] += 1
