"""The LoRA adapters that an operator has loaded or unloaded, which a new engine must match."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from draftgate.host.files import stamp_of
from draftgate.messages.launch import LOAD_ADAPTER, UNLOAD_ADAPTER
from draftgate.supervisor.engine.client import EngineClient
from draftgate.supervisor.kept.copies import LocalFile, choose, with_copies

_REPLACED = "its files have changed or gone, and no copy was kept. Load it again"


class Load:
    """An operator's request to load an adapter, with its files as they were. Each call blocks."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._path = request, str(request.get("lora_path", ""))
        self.file = LocalFile(stamp_of(self._path) if self._path else None)

    def copy(self, room: int) -> None:
        self.file = with_copies({self._path: self.file}, max(0, room))[self._path]

    def again(self, folder: Path) -> dict[str, Any] | None:
        """A request that loads the same weights, if there is one. It may fill `folder`."""
        files, needed = choose([self._path], {self._path: self.file}, afresh=False)
        if needed:
            return self._request | {"lora_path": needed[self._path].unpack(folder)}
        return self._request if files[self._path].stamp == self.file.stamp else None


class _Change(NamedTuple):
    load: Load | None
    """None if it was unloaded."""
    overrides: object
    """What the config had under that name. Once it has something else, the config wins."""


class Adapters:
    def __init__(self) -> None:
        self.configured: Mapping[str, object] = {}
        self.lost: dict[str, str] = {}
        """Why each did not come back. It is tried again at the next start."""
        self.cards: dict[str, dict[str, Any]] = {}
        """The last engine's entries of `/v1/models`, the model's own first."""
        self._changes: dict[str, _Change] = {}

    @property
    def claimed(self) -> tuple[str, ...]:
        """With those that are lost."""
        changes = self._in_force(self.configured)
        names = dict.fromkeys([*self.configured, *changes])
        return tuple(name for name in names if name not in changes or changes[name])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self.claimed if name not in self.lost)

    @property
    def added(self) -> tuple[str, ...]:
        """Those that the config does not know."""
        return tuple(name for name in self.claimed if name not in self.configured)

    @property
    def warnings(self) -> list[str]:
        return [f"the adapter '{name}' did not come back: {why}" for name, why in self.lost.items()]

    @property
    def copied_bytes(self) -> int:
        copies = (change.load.file.copy for change in self._changes.values() if change.load)
        return sum(copy.size for copy in copies if copy)

    def was_unloaded(self, name: str) -> bool:
        return self._changes.get(name) == _Change(None, self.configured.get(name))

    def serves(self, name: str) -> bool:
        change, configured = self._changes.get(name), self.configured.get(name)
        if change and change.overrides == configured:
            return change.load is not None and name not in self.lost
        return configured is not None

    def note(self, name: str, load: Load | None) -> None:
        self.lost.pop(name, None)
        self._changes[name] = _Change(load, self.configured.get(name))
        if load is None and name not in self.configured:
            del self._changes[name]

    def forget_overruled(self) -> None:
        """Once a reload can no longer be undone."""
        kept = self._in_force(self.configured)
        self._changes = {name: self._changes[name] for name in kept}

    async def restore(self, client: EngineClient, configured: Mapping[str, object]) -> None:
        lost = {}
        for number, (name, load) in enumerate(self._in_force(configured).items()):
            if name in configured:
                await _call(client, UNLOAD_ADAPTER, {"lora_name": name})
            if not load:
                continue
            request = await asyncio.to_thread(load.again, client.path.parent / f"adapter-{number}")
            if error := await _call(client, LOAD_ADAPTER, request) if request else _REPLACED:
                lost[name] = error
        self.cards, self.lost = await client.cards(), lost

    def _in_force(self, configured: Mapping[str, object]) -> dict[str, Load | None]:
        changes = self._changes.items()
        return {name: c.load for name, c in changes if c.overrides == configured.get(name)}


async def _call(client: EngineClient, route: str, body: dict[str, Any]) -> str | None:
    async with client.session.post(route, json=body) as response:
        if response.ok:
            return None
        return f"{route} answered {response.status}, {(await response.text())[:300]}"
