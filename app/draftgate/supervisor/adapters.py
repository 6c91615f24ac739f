"""The LoRA adapters that an operator has loaded or unloaded, which a new engine must match."""

from typing import Any

from draftgate.messages.launch import LOAD_ADAPTER, UNLOAD_ADAPTER
from draftgate.supervisor.engine.client import EngineClient


class Adapters:
    def __init__(self) -> None:
        self.loaded: dict[str, dict[str, Any]] = {}
        """By name, the request that loaded each."""
        self.cards: dict[str, dict[str, Any]] = {}
        """The last engine's entries of `/v1/models`, the model's own among them."""
        self._unloaded: set[str] = set()

    def names(self, configured: tuple[str, ...]) -> tuple[str, ...]:
        kept = (name for name in configured if name not in self._unloaded)
        return tuple(dict.fromkeys([*kept, *self.loaded]))

    async def note(self, request: dict[str, Any], client: EngineClient, *, loaded: bool) -> None:
        """No command of the supervisor's, since a swap that is under way waits for this call."""
        name = request["lora_name"]
        if loaded:
            self.loaded[name] = request
            self._unloaded.discard(name)
        else:
            self.loaded.pop(name, None)
            self._unloaded.add(name)
        self.cards = await client.cards()

    async def restore(self, client: EngineClient, configured: tuple[str, ...]) -> list[str]:
        """Gives warnings. An adapter that fails is tried again at the next start."""
        calls: list[tuple[str, dict[str, Any]]] = [
            (UNLOAD_ADAPTER, {"lora_name": name}) for name in configured if name in self._unloaded
        ]
        for name, request in self.loaded.items():
            calls.append((LOAD_ADAPTER, {**request, "load_inplace": name in configured}))
        warnings = []
        for route, body in calls:
            async with client.session.post(route, json=body) as response:
                if not response.ok:
                    warnings.append(
                        f"the adapter '{body['lora_name']}' is not as it was before this start: "
                        f"{route} answered {response.status}, {(await response.text())[:300]}"
                    )
        self.cards = await client.cards()
        return warnings
