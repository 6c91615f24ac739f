"""Marks each request as its tenant's, at the one place that every route's requests pass."""

import functools
import hashlib
from types import ModuleType
from typing import Any

from draftgate.engine.tenants.context import visit
from draftgate.messages.tenants import tagged


def mark_requests(engine: Any) -> None:
    assign = engine.input_processor.assign_request_id

    def assign_and_mark(request: Any) -> None:
        assign(request)
        if not ((own := visit.get()) and own.is_apart):
            return
        request.request_id = tagged(own.tag, request.request_id)
        if own.has_own_caches:
            # Whatever salt a client gives is only ever part of its own.
            salt = f"{own.tag}:{request.cache_salt or ''}".encode(errors="surrogatepass")
            request.cache_salt = hashlib.sha256(salt).hexdigest()
        for feature in request.mm_features or ():
            # /inference/v1/generate takes these from the client.
            feature.identifier = _owned(own.tag, feature.identifier)
            feature.mm_hash = feature.mm_hash and _owned(own.tag, feature.mm_hash)

    engine.input_processor.assign_request_id = assign_and_mark


def mark_media(module: ModuleType) -> None:
    """A client may name an image by an id of its own choice, and later leave the image out."""
    get_hashes = module.ProcessorInputs.get_mm_hashes

    @functools.wraps(get_hashes)
    def get_own_hashes(self: Any, *args: Any, **kwargs: Any) -> dict[str, list[str]]:
        hashes: dict[str, list[str]] = get_hashes(self, *args, **kwargs)
        if not ((own := visit.get()) and own.is_apart):
            return hashes
        return {kind: [f"{own.tag}-{each}" for each in items] for kind, items in hashes.items()}

    module.ProcessorInputs.get_mm_hashes = get_own_hashes


def _owned(tag: str, name: str) -> str:
    return name if name.startswith(f"{tag}-") else f"{tag}-{name}"
