"""Engines on one GPU start in turn: each measures the free memory, and would count the other's."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Set

from draftgate.drafters.devices import Device


class Turns:
    def __init__(self) -> None:
        self._queue: dict[asyncio.Event, Set[Device]] = {}

    @contextlib.asynccontextmanager
    async def take(self, gpus: Set[Device]) -> AsyncIterator[None]:
        earlier = [over for over, theirs in self._queue.items() if _may_share(gpus, theirs)]
        own = asyncio.Event()
        self._queue[own] = gpus
        try:
            for over in earlier:
                await over.wait()
            yield
        finally:
            del self._queue[own]
            own.set()


def _may_share(ours: Set[Device], theirs: Set[Device]) -> bool:
    return any(_may_be_one(a, b) for a in ours for b in theirs)


def _may_be_one(a: Device, b: Device) -> bool:
    if isinstance(a, str) and isinstance(b, str):
        return a.startswith(b) or b.startswith(a)  # A UUID may be cut short.
    # Only the driver knows which number a UUID has.
    return a == b or isinstance(a, str) or isinstance(b, str)
