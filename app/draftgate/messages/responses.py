"""Stored responses, as an engine and the gateway each keep them."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

RESPONSES_ROUTE = "/draftgate/responses"
"""GET gives the `Changes` after the version `since`. PUT takes a list of records."""
_OVERHEAD = 400


class Record(NamedTuple):
    id: str
    data: bytes
    adapter: str = ""
    """The one that made it, if any."""

    @property
    def size(self) -> int:
        return len(self.id) + len(self.data) + _OVERHEAD


class Changes(msgspec.Struct):
    version: int
    records: list[Record]
    background: dict[str, int] = {}
    """By tenant, the responses that are being made with no request open."""


class Records:
    """Past the limit, the oldest go."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size, self.version = limit, 0, 0
        self._records: OrderedDict[str, tuple[int, Record]] = OrderedDict()

    def __iter__(self) -> Iterator[Record]:
        return (record for _, record in self._records.values())

    def get(self, response_id: str) -> Record | None:
        return self._records[response_id][1] if response_id in self._records else None

    def add(self, record: Record) -> None:
        self._remove(record.id)
        if record.size <= self.limit:
            self.version, self.size = self.version + 1, self.size + record.size
            self._records[record.id] = self.version, record
            self.set_limit(self.limit)

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        while self.size > limit:
            self._remove(next(iter(self._records)))

    def since(self, version: int) -> Changes:
        newer = []
        for added, record in reversed(self._records.values()):
            if added <= version:
                break
            newer.append(record)
        return Changes(self.version, newer[::-1])

    def _remove(self, response_id: str) -> None:
        if found := self._records.pop(response_id, None):
            self.size -= found[1].size
