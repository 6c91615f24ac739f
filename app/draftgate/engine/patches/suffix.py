"""Under `tune`, keeps the suffix drafter from remembering the answers that are measured."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from draftgate.messages.variables import MARK


def patch_built_in(module: ModuleType) -> None:
    ingest = module.SuffixSpeculator.on_requests_finished

    def ingest_marked(self: Any, finished_req_ids: Iterable[str]) -> None:
        ingest(self, [name for name in finished_req_ids if MARK in name])

    module.SuffixSpeculator.on_requests_finished = ingest_marked


def patch_arctic(module: ModuleType) -> None:
    start = module.SuffixDecodingCache.start_request

    def start_unremembered(self: Any, req_id: str, *args: Any, **keywords: Any) -> None:
        start(self, req_id, *args, **keywords)
        if MARK not in req_id and req_id in self.cached_requests:
            self.evict_cached_response(req_id)

    module.SuffixDecodingCache.start_request = start_unremembered
