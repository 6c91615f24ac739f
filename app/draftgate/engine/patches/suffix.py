"""Decides which answers the suffix drafter remembers for other requests.

Once a server has several tenants it remembers none, and forgets those that it had. Under `tune` it
remembers none that is measured.
"""

import os
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from draftgate.messages.tenants import tag_in
from draftgate.messages.variables import MARK, SELECTIVE


def _may_remember(drafter: Any, request_id: str) -> bool:
    is_shared = getattr(drafter, "draftgate_shared", False)
    return not is_shared and (MARK in request_id or SELECTIVE not in os.environ)


def _becomes_shared(drafter: Any, request_id: str) -> bool:
    if getattr(drafter, "draftgate_shared", False) or not tag_in(request_id):
        return False
    drafter.draftgate_shared = True
    return True


def patch_built_in(module: ModuleType) -> None:
    kind = module.SuffixSpeculator
    add, ingest, forget = kind.add_request, kind.on_requests_finished, kind.reset_state

    def add_request(self: Any, index: int, request: Any) -> None:
        if _becomes_shared(self, request.req_id):
            forget(self)
        add(self, index, request)

    def ingest_some(self: Any, finished_req_ids: Iterable[str]) -> None:
        ingest(self, [name for name in finished_req_ids if _may_remember(self, name)])

    kind.add_request, kind.on_requests_finished = add_request, ingest_some


def patch_arctic(module: ModuleType) -> None:
    start = module.SuffixDecodingCache.start_request

    def start_request(self: Any, req_id: str, *args: Any, **keywords: Any) -> None:
        for earlier in list(self.cached_requests) if _becomes_shared(self, req_id) else ():
            self.evict_cached_response(earlier)
        start(self, req_id, *args, **keywords)
        if not _may_remember(self, req_id) and req_id in self.cached_requests:
            self.evict_cached_response(req_id)

    module.SuffixDecodingCache.start_request = start_request
