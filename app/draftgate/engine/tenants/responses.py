"""vLLM's stored responses, within a bound on memory, and in a form that outlives this engine.

vLLM keeps a response, its messages and its events in three dicts that only grow. Here the three
are one pickled record. The gateway keeps a copy, which it never opens, for the next engine.
"""

import asyncio
import io
import logging
import pickle
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from draftgate.engine.tenants.context import visit
from draftgate.messages.responses import Changes, Record, Records
from draftgate.messages.tenants import stored_id

logger = logging.getLogger("vllm.draftgate")

_UNFINISHED = ("queued", "in_progress")


@dataclass(eq=False)
class _Entry:
    response: Any = None
    messages: Any = None
    events: Any = None
    task: Any = None
    """Of a response that is being made in the background."""
    tenant: str = ""
    is_open: bool = False
    """Whether the request that made it is still there."""


_own: ContextVar[_Entry] = ContextVar("response")
"""What the present request is making. It is dropped with the request, unless it gets a response."""


class ResponseStore:
    def __init__(self, limit: int) -> None:
        self.records = Records(limit)
        self.running: dict[str, _Entry] = {}
        self.making: set[_Entry] = set()
        """With those whose id a later one has taken."""
        self._models: Any = None

    def changes(self, version: int) -> Changes:
        changes = self.records.since(version)
        unattended = (each for each in self.making if not (each.events and each.is_open))
        changes.background = dict(Counter(each.tenant for each in unattended))
        return changes

    def attach(self, app: Any) -> bool:
        serving = getattr(app.state, "openai_serving_responses", None)
        if not (serving and serving.enable_store):
            return False
        self._models = serving.models
        parts = {"response_store": "response", "msg_store": "messages", "event_store": "events"}
        for name, part in (*parts.items(), ("background_tasks", "task")):
            getattr(serving, name)
            setattr(serving, name, _Part(self, part))
        app.middleware_stack = _with_own_entry(app.middleware_stack or app.build_middleware_stack())
        return True

    def find(self, response_id: str) -> _Entry | None:
        if entry := self.running.get(response_id):
            return entry
        if not (record := self.records.get(response_id)):
            return None
        try:
            response, messages, events = pickle.loads(record.data)
        except Exception:
            logger.warning("A response that another version of vLLM stored cannot be read")
            return None
        if response.status in _UNFINISHED:
            response.status, events = "failed", None  # Nothing is making it any more.
        return _Entry(response, messages, events and (events, asyncio.Event()))

    def save(self, response_id: str, entry: _Entry) -> None:
        with io.BytesIO() as data:
            _Pickler(data).dump((entry.response, entry.messages, entry.events and entry.events[0]))
            adapter = "" if self._models.is_base_model(name := entry.response.model) else name
            self.records.add(Record(response_id, data.getvalue(), adapter))


class _Part:
    """As much of a dict as vLLM uses."""

    def __init__(self, store: ResponseStore, part: str) -> None:
        self._store, self._part = store, part

    def get(self, response_id: str) -> Any:
        return getattr(self._store.find(_key(response_id)), self._part, None)

    __getitem__ = get

    def __contains__(self, response_id: str) -> bool:
        return self.get(response_id) is not None

    def __setitem__(self, response_id: str, value: Any) -> None:
        setattr(entry := _own.get(), self._part, value)
        if self._part == "response":
            self._store.save(_key(response_id), entry)
        elif self._part == "task":
            self._store.running[_key(response_id)] = entry
            self._store.making.add(entry)

    def pop(self, response_id: str, _: None) -> None:
        """A background task has ended."""
        self._store.making.discard(entry := _own.get())
        if self._store.running.get(key := _key(response_id)) is entry:
            del self._store.running[key]
            if entry.response.status in _UNFINISHED:
                entry.response.status = "failed"
            self._store.save(key, entry)


def _key(response_id: str) -> str:
    """So each tenant has ids of its own."""
    return stored_id(_tenant(), response_id)


def _tenant() -> str:
    return own.tenant if (own := visit.get()) else ""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # pydantic leaves some of a request's lists as iterators.
        if isinstance(value, Iterator):
            return list, (list(value),)
        return NotImplemented


def _with_own_entry(app: ASGIApp) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        token = _own.set(entry := _Entry(tenant=_tenant(), is_open=True))
        try:
            await app(scope, receive, send)
        finally:
            entry.is_open = False
            _own.reset(token)

    return call
