"""What operators and clients have put into an engine, which each new one is given."""

from typing import Any

from draftgate.supervisor.engine.client import EngineClient
from draftgate.supervisor.kept.adapters import Adapters
from draftgate.supervisor.kept.responses import StoredResponses
from draftgate.supervisor.kept.updates import Updates
from draftgate.waiting import Notifier


class Sleep:
    def __init__(self) -> None:
        self._calls: list[str] = []
        """Since the engine was last wide awake."""
        self._woken = Notifier()

    def __bool__(self) -> bool:
        return bool(self._calls)

    async def note(self, target: str, client: EngineClient) -> None:
        self._calls = [*(call for call in self._calls if call != target), target]
        if await client.stats.refresh(5) and (stats := client.stats.value) and not stats.sleeping:
            self._calls = []
            self._woken.notify()

    async def until_awake(self, client: EngineClient) -> None:
        while self and (stats := client.stats.value) and stats.sleeping:
            await self._woken.changed(timeout=5)  # In case `note` got no answer.

    async def restore(self, client: EngineClient) -> list[str]:
        for target in self._calls:
            async with client.session.post(target) as response:
                if not response.ok:
                    self._calls = []
                    return [f"the model is no longer asleep: {target} answered {response.status}"]
        await client.stats.refresh(5)
        return []


class KeptState:
    """It is no command of the supervisor's to change this, since a swap waits for such calls."""

    def __init__(self, max_stored_bytes: int) -> None:
        self.adapters, self.sleep = Adapters(), Sleep()
        self.responses = StoredResponses(max_stored_bytes)
        self.updates = Updates()

    async def restore(self, client: EngineClient, adapters: dict[str, Any]) -> list[str]:
        """Gives warnings. `adapters` are those in the new engine's config."""
        await self.responses.restore(client)
        await self.adapters.restore(client, adapters)
        return await self.sleep.restore(client)
