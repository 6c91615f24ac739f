"""Telling that a local checkpoint was replaced, as `train` replaces a head in its folder."""

from contextlib import suppress
from pathlib import Path

from draftgate.config.schema import Model
from draftgate.drafters.plan import Plan

Fingerprint = frozenset[tuple[Path, int, int]]


def fingerprint(model: Model, plan: Plan) -> Fingerprint:
    draft = plan.speculation.vllm_config.get("model") if plan.speculation else None
    found = set()
    for folder in filter(None, (model.model, draft)):
        with suppress(OSError):
            for file in Path(folder).glob("*.safetensors"):
                found.add((file, (status := file.stat()).st_size, status.st_mtime_ns))
    return frozenset(found)
