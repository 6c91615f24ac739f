"""The length of a context, as a checkpoint and as vLLM's options give it."""

import re

from draftgate.drafters.checkpoints.checkpoint import Checkpoint, Settings


def context_of(checkpoint: Checkpoint) -> int | None:
    longest = checkpoint.count("max_position_embeddings")
    for key in ("rope_parameters", "rope_scaling"):
        rope: Settings = checkpoint.text.section(key)
        original, factor = rope.count("original_max_position_embeddings"), rope.get("factor")
        is_yarn = "yarn" in (rope.word("rope_type") or rope.word("type"))
        if is_yarn and original and isinstance(factor, int | float) and 0 < factor < 2**20:
            return int(original * factor)
    return longest


def token_count(value: object) -> int | None:
    """vLLM's way of writing one: 32000, 32k (× 1000) or 32K (× 1024)."""
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([kKmM]?)", str(value).strip())
    units = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return int(float(found[1]) * units[found[2]]) if found else None
