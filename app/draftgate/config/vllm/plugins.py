"""The plugins that an engine's vLLM would load, and what each could add to it."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from draftgate.host.installed import search_path

Addition = Literal["option", "choice", "method", "model"]
"""`model` is an architecture or a checkpoint's format, and may replace one of vLLM's own."""

# A general plugin fills vLLM's registries, before the parser is built. A platform is also handed
# the parser, whose closed choices it may widen. No kind adds a drafter's key or lifts a refusal:
# those are fixed in one class. The other groups add routes, loggers and processors.
_BY_GROUP: dict[str, tuple[Addition, ...]] = {
    "vllm.general_plugins": ("option", "method", "model"),
    "vllm.platform_plugins": ("option", "choice", "method", "model"),
}
# Packages whose plugins add none of these: vLLM's own, and AMD's, which is in every ROCm install
# and only reads `additional_config`.
_NEUTRAL = ("vllm", "quark")


@dataclass(frozen=True)
class Plugin:
    name: str
    additions: tuple[Addition, ...]


def loaded(env: Mapping[str, str]) -> tuple[Plugin, ...]:
    """Those that could add something to an engine with this environment."""
    allowed = env.get("VLLM_PLUGINS", os.environ.get("VLLM_PLUGINS"))
    found = _installed(env.get("PYTHONPATH", ""))
    return tuple(each for each in found if allowed is None or each.name in allowed.split(","))


@functools.lru_cache(maxsize=64)
def _installed(own_path: str) -> tuple[Plugin, ...]:
    return tuple(
        Plugin(point.name, _BY_GROUP[point.group])
        for package in metadata.distributions(path=search_path(own_path))
        for point in package.entry_points
        if point.group in _BY_GROUP and point.value.partition(".")[0] not in _NEUTRAL
    )
