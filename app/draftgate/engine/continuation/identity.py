"""Digests that say whether another engine would give the same answer. Each call blocks."""

import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

from draftgate.host.files import Stamp, digest_of_weights, stamp_of


class Weights:
    """Make it before the engine loads them."""

    def __init__(self, source: str) -> None:
        self._source, self._stamp = source, stamp_of(source)

    def digest(self) -> str:
        """Call it once they are loaded."""
        return weights_digest(self._source, self._stamp)


def weights_digest(source: str, stamp: Stamp | None) -> str:
    """`stamp` is from before they were loaded. If they have changed since, nothing matches."""
    if stamp is None:
        return _digest(source)
    found = digest_of_weights(source)
    return found if stamp_of(source) == stamp else secrets.token_hex(8)


def engine_digest(engine: Any, weights: Weights) -> str:
    """Of the target and its tokenizer. The drafter has no part in an answer."""
    model, tokenizer = engine.model_config, engine.renderer.tokenizer
    revision = None if os.path.exists(model.model) else _revision(model)  # noqa: PTH110
    is_random = engine.vllm_config.load_config.load_format == "dummy"
    return _digest(
        weights.digest(),
        revision,
        (model.dtype, model.quantization, model.hf_overrides, is_random and model.seed),
        sorted(tokenizer.get_vocab().items()) if tokenizer else None,
    )


def _revision(model: Any) -> object:
    """The commit of a hub's checkpoint, since its branch may have moved."""
    from huggingface_hub import try_to_load_from_cache

    if commit := getattr(model.hf_config, "_commit_hash", None):
        return commit
    cached = try_to_load_from_cache(model.model, "config.json", revision=model.revision)
    return Path(cached).parent.name if isinstance(cached, str) else model.revision


def _digest(*parts: object) -> str:
    # A function among them is known by its name, since its address differs.
    text = json.dumps(parts, default=lambda value: getattr(value, "__name__", str(value)))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
