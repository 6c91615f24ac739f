"""The scheduler's side of a trial of two heads: what each one's drafts come to in its turn."""

from collections.abc import Iterable, Set

from draftgate.engine.length.readings import Batch, Decoding
from draftgate.engine.lookup.rows import Rows

MENDING_BUDGET = 0.02
"""The share of the time that may go to computing cached prompts again for the other weights."""


class Turn:
    def __init__(self, length: int, running: int) -> None:
        self.length, self._running = length, running
        self._drafts = self._accepted = self._finished = 0
        self._counted: set[str] = set()

    @property
    def facts(self) -> dict[str, int]:
        """As in `HeadReport`."""
        counts = {"drafts": self._drafts, "accepted": self._accepted, "finished": self._finished}
        return counts | {"length": self.length, "running": self._running}

    def count(self, batch: Batch, decoding: Decoding, rows: Rows | None, holed: Set[str]) -> None:
        """Only the head's own drafts, for requests whose cache these weights alone have filled."""
        for index, key in enumerate(decoding.ids):
            if key in holed:
                continue
            if rows:
                row = rows.each[index]
                is_own, accepted = bool(row.drafted) and not row.copied, row.accepted
            else:
                is_own, accepted = bool(batch.drafts.get(key)), decoding.gained[index] - 1
            if is_own:
                self._counted.add(key)
                self._drafts += 1
                self._accepted += accepted

    def finish(self, request_ids: Iterable[str]) -> None:
        ended = self._counted.intersection(request_ids)
        self._counted -= ended
        self._finished += len(ended)


class MendingBudget:
    def __init__(self) -> None:
        self._debt = 0.0

    def is_left(self) -> bool:
        return self._debt <= 0

    def spend(self, mending: float, seconds: float) -> None:
        """`mending` is the share of a step that went to it."""
        self._debt = max(0.0, self._debt + (mending - MENDING_BUDGET) * seconds)
