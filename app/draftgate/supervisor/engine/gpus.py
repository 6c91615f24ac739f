"""Which GPUs each model has, and whose turn it is to load onto them."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Set

from draftgate.config.schema import Config
from draftgate.drafters.devices import Device, assign_devices, default_gpus, occupied_gpus
from draftgate.host import installed
from draftgate.supervisor.setup import Gpus, Setup


class GpuAllocator:
    def __init__(self) -> None:
        self._on_cpu, self._starts = installed.is_cpu_build(), StartQueue()

    def plan(self, config: Config, held: Mapping[str, tuple[int, ...]]) -> dict[str, Gpus]:
        """By model, those that it would get. `held` are those of the models that run."""
        return {} if self._on_cpu else assign_devices(config, held)

    def held(self, setup: Setup | None) -> Gpus:
        """Those that it was given or took by default."""
        if self._on_cpu or not setup:
            return None
        return setup.devices or default_gpus(setup.resolved.model)

    def may_share(self, one: Setup, other: Setup) -> bool:
        """Whether their engines may need the same memory, as on a CPU they always do."""
        return self._on_cpu or _may_share(_occupied(one), _occupied(other))

    def turn(self, setup: Setup) -> contextlib.AbstractAsyncContextManager[None]:
        return self._starts.take(set() if self._on_cpu else _occupied(setup))


def _occupied(setup: Setup) -> set[Device]:
    return occupied_gpus(setup.options, {**os.environ, **setup.choice.plan.env})


class StartQueue:
    """Engines on one GPU start in turn: each measures the free memory, which others take."""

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
