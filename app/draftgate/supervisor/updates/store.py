"""A server's view of a folder of revisions. It outlasts engines, and a folder that fails."""

import asyncio
from collections.abc import Callable

from draftgate.drafters.revisions.folder import RevisionFolder
from draftgate.drafters.revisions.state import State


class Store:
    def __init__(self, path: str) -> None:
        self.folder, self.state = RevisionFolder(path), State()
        self.published: dict[str, float | None] = {}
        """Each revision with its time, the oldest first."""
        self._unsaved: list[Callable[[State], None]] = []
        self._saved = State()
        self.warning: str | None = None

    async def refresh(self) -> None:
        """Raises OSError, or ConfigError for a newer format."""
        await asyncio.to_thread(self._refresh)

    async def change(self, change: Callable[[State], None]) -> None:
        """It counts at once, and is written as soon as the folder allows."""
        self._unsaved.append(change)
        await self.refresh()

    def _refresh(self) -> None:
        folder = self.folder
        found = folder.read()
        # A lost state is written again, or the trainer would start one that forgets what is kept.
        is_lost = not found and self._saved.history and folder.names()
        if self._unsaved or is_lost:
            self._save()
            found = folder.read()
        self._saved = found or self._saved
        state = self._saved.model_copy(deep=True)
        for change in self._unsaved:
            change(state)
        self.state = state
        self.published = {name: folder.published(name) for name in folder.names()}

    def _save(self) -> None:
        try:
            with self.folder.changing(self._saved) as state:
                for change in self._unsaved:
                    change(state)
        except OSError as error:
            self.warning = (
                f"{self.folder.path} cannot be written ({error.strerror}), so other replicas, the "
                "trainer and the next start do not know which revision is kept. Make it writable"
            )
        else:
            self._unsaved, self.warning = [], None
