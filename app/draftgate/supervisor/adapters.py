"""The LoRA adapters that an operator has loaded or unloaded, which a new engine must match."""

from typing import Any

import aiohttp

from draftgate.messages.launch import LOAD_ADAPTER, UNLOAD_ADAPTER


class Adapters:
    def __init__(self) -> None:
        self.loaded: dict[str, dict[str, Any]] = {}
        """By name, the request that loaded each."""
        self._unloaded: set[str] = set()

    def names(self, configured: tuple[str, ...]) -> tuple[str, ...]:
        kept = (name for name in configured if name not in self._unloaded)
        return tuple(dict.fromkeys([*kept, *self.loaded]))

    def note(self, request: dict[str, Any], *, loaded: bool) -> None:
        name = request["lora_name"]
        if loaded:
            self.loaded[name] = request
            self._unloaded.discard(name)
        else:
            self.loaded.pop(name, None)
            self._unloaded.add(name)

    async def restore(
        self, session: aiohttp.ClientSession, configured: tuple[str, ...]
    ) -> list[str]:
        """Gives warnings. An adapter that fails is tried again at the next start."""
        calls: list[tuple[str, dict[str, Any]]] = [
            (UNLOAD_ADAPTER, {"lora_name": name}) for name in configured if name in self._unloaded
        ]
        for name, request in self.loaded.items():
            calls.append((LOAD_ADAPTER, {**request, "load_inplace": name in configured}))
        warnings = []
        for route, body in calls:
            async with session.post(route, json=body) as response:
                if not response.ok:
                    warnings.append(
                        f"the adapter '{body['lora_name']}' is not as it was before this start: "
                        f"{route} answered {response.status}, {(await response.text())[:300]}"
                    )
        return warnings
