"""Checks a revision and has an engine load it, and remembers those that failed."""

import asyncio
import time
from dataclasses import dataclass
from typing import Literal

from draftgate.drafters.checkpoints.checkpoint import Checkpoint
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.revisions.folder import RevisionFolder
from draftgate.drafters.revisions.shape import files_of
from draftgate.errors import DraftgateError
from draftgate.messages.updates import BASE, HeadOrder, HeadReport
from draftgate.supervisor.engine.client import EngineClient

_RETRY_SECONDS = 300
_READ_SECONDS = 600


class NotLoaded(DraftgateError):
    pass


class Asleep(DraftgateError):
    pass


class Unsupported(DraftgateError):
    pass


@dataclass
class Failure:
    reason: str
    tries: int
    time: float
    stamp: object


class Loader:
    def __init__(
        self,
        client: EngineClient,
        folder: RevisionFolder,
        head: Checkpoint | None,
        target: str,
    ) -> None:
        self.failures: dict[str, Failure] = {}
        self.pause: float | None = None
        """The seconds for which the last load of a new revision held up the engine."""
        self._client, self._folder = client, folder
        self._head, self._target = head, target

    async def order(
        self, verb: Literal["report", "try", "serve"], revision: str = BASE
    ) -> HeadReport:
        """For weights that the engine holds."""
        report = await self._send(HeadOrder(verb=verb, revision=revision))
        if report.waits:
            raise Asleep("the model is asleep. Wake it up first")
        return report

    async def is_due(self, revision: str) -> bool:
        """One that failed is tried again when its files change, or after a while."""
        if not (failure := self.failures.get(revision)):
            return True
        is_old = time.monotonic() > failure.time + _RETRY_SECONDS
        return is_old or await asyncio.to_thread(self._stamp, revision) != failure.stamp

    async def load(self, verb: Literal["try", "serve"], revision: str, back: str) -> HeadReport:
        """After `NotLoaded`, every rank has `back`."""
        stamp = await asyncio.to_thread(self._stamp, revision)
        try:
            await self._read(revision)
            report = await self.order("try", revision)
        except (Unreadable, NotLoaded, OSError) as error:
            await self.order("serve", back)
            reason, earlier = str(error).rstrip("."), self.failures.get(revision)
            tries = earlier.tries + 1 if earlier else 1
            self.failures[revision] = Failure(reason, tries, time.monotonic(), stamp)
            raise NotLoaded(reason) from error
        self.failures.pop(revision, None)
        self.pause = report.seconds
        # Only now that all ranks have it may they forget the weights to go back to.
        return report if verb == "try" else await self.order("serve", revision)

    async def _read(self, revision: str) -> None:
        if revision == BASE:
            return
        folder = self._folder.path / revision
        files = await asyncio.to_thread(files_of, folder, self._head, self._target)
        order, began = HeadOrder(verb="read", revision=revision, files=files), time.monotonic()
        while (await self._send(order)).waits:
            if (stats := self._client.stats.value) and stats.sleeping:
                raise Asleep("the model is asleep. Wake it up first")
            if time.monotonic() > began + _READ_SECONDS:
                raise NotLoaded(f"its files were not read within {_READ_SECONDS} s")
            await asyncio.sleep(0.1)

    async def _send(self, order: HeadOrder) -> HeadReport:
        report = await self._client.order_head(order)
        if report.obstacle:
            raise Unsupported(report.obstacle)
        if report.error:
            raise NotLoaded(report.error)
        return report

    def _stamp(self, revision: str) -> object:
        try:
            found = ((file.name, file.stat()) for file in (self._folder.path / revision).iterdir())
            return sorted((name, each.st_size, each.st_mtime_ns) for name, each in found)
        except OSError:
            return None
