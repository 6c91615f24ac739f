"""Which GPUs each model has, and whose turn it is to load onto them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Set
from typing import Any

from draftgate.config.schema import Config, Model
from draftgate.drafters.devices import Device, assign_devices, default_gpus, occupied_gpus
from draftgate.host import installed

Gpus = tuple[int, ...] | None
"""None leaves them to vLLM."""


class GpuAllocator:
    def __init__(self, config: Config) -> None:
        self._on_cpu, self._starts = installed.is_cpu_build(), StartQueue()
        self._assigned = self.plan(config, {})

    def plan(self, config: Config, held: Mapping[str, tuple[int, ...]]) -> dict[str, Gpus]:
        """By model, those that it would get. `held` are those of the models that run."""
        return {} if self._on_cpu else assign_devices(config, held)

    def assigned(self, name: str) -> Gpus:
        return self._assigned.get(name)

    def assign(self, name: str, gpus: Gpus) -> None:
        self._assigned[name] = gpus

    def held(self, name: str, model: Model) -> Gpus:
        """Those that it was given or took by default."""
        return None if self._on_cpu else self.assigned(name) or default_gpus(model)

    def turn(
        self, options: dict[str, Any], env: Mapping[str, str]
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """For the start of an engine with these options and this whole environment."""
        return self._starts.take(set() if self._on_cpu else occupied_gpus(options, env))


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
