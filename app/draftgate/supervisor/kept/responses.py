"""The gateway's copy of a model's stored responses."""

import asyncio
from functools import partial

import msgspec

from draftgate.messages.responses import RESPONSES_ROUTE, Changes, Record, Records
from draftgate.polling import Polled
from draftgate.supervisor.engine.client import EngineClient

_BATCH_BYTES = 2**22
_PATIENCE = 10


class StoredResponses:
    def __init__(self, limit: int) -> None:
        self.records = Records(limit)
        self.background: dict[str, int] = {}
        """By tenant. They count towards its limits, as open requests do."""
        self._changes: Polled[None] | None = None
        self._version = 0
        """The engine's, as of the last copy."""

    async def restore(self, client: EngineClient) -> None:
        self._changes, self._version, self.background = None, 0, {}
        if not client.abilities.stores_responses:
            return
        for batch in _batches(list(self.records)):
            body = msgspec.msgpack.encode(batch)
            async with client.session.put(RESPONSES_ROUTE, data=body, raise_for_status=True) as put:
                self._version = await put.json()
        self._changes = Polled(partial(self._copy, client))

    async def update(self) -> None:
        if self._changes:
            await self._changes.refresh(_PATIENCE)

    async def follow(self, client: EngineClient) -> None:
        """Those that are made in the background end with no request to tell of it."""
        while self._changes:
            await asyncio.sleep(1)
            stats = client.stats.value
            is_behind = stats and (
                stats.responses_version > self._version or stats.background_responses
            )
            if is_behind or self.background:
                await self.update()

    async def _copy(self, client: EngineClient) -> None:
        query = {"since": self._version, "limit": self.records.limit}
        async with client.session.get(RESPONSES_ROUTE, params=query, raise_for_status=True) as got:
            changes = msgspec.msgpack.decode(await got.read(), type=Changes)
        for record in changes.records:
            self.records.add(record)
        self._version, self.background = changes.version, changes.background


def _batches(records: list[Record]) -> list[list[Record]]:
    batches: list[list[Record]] = []
    size = _BATCH_BYTES
    for record in records:
        if size >= _BATCH_BYTES:
            batches, size = [*batches, []], 0
        batches[-1].append(record)
        size += record.size
    return batches
