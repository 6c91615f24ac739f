"""`/metrics` for a caller who may not know of every model."""

import functools
import re
from collections.abc import Callable, Mapping

from draftgate.config.schema import NONE, Model
from draftgate.gateway.api.metrics import escaped
from draftgate.gateway.http.caller import Caller

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
# A list of what is known to hold no name, since vLLM puts adapters' names in labels too.
_PLAIN = frozenset(
    {"model_name", "drafter", "method", "route", "status", "reason", "log", "position", "le"}
    | {"engine", "finished_reason", "sleep_state", "source", "block_size", "num_gpu_blocks"}
)
_CACHE_SIZES = "vllm:cache_config_info"

_Labels = dict[str, str]


def masked(page: str, caller: Caller, models: Mapping[str, Model]) -> str:
    """A tenant gets its own models. A caller with no key gets them all, by number."""
    if caller.is_stranger:
        return _filtered(page, functools.partial(_numbered, _numbers(models)))
    own = {"", *(escaped(name) for name in models if caller.sees(name))}
    return _filtered(
        page, lambda _, labels: labels if labels.get("model_name", "") in own else None
    )


def _filtered(page: str, change: Callable[[str, _Labels], _Labels | None]) -> str:
    lines = []
    for line in page.split("\n"):
        name, _, rest = line.partition("{")
        written, _, value = rest.rpartition("}")
        if not rest or line.startswith("#"):
            lines.append(line)
        elif labels := change(name, dict(_LABEL.findall(written))):
            written = ",".join(f'{key}="{text}"' for key, text in labels.items())
            lines.append(f"{name}{{{written}}}{value}")
    return "\n".join(lines)


def _numbers(models: Mapping[str, Model]) -> dict[tuple[str, str | None], _Labels]:
    """By model and drafter, the labels that stand for them. They are the same on every replica."""
    found: dict[tuple[str, str | None], _Labels] = {("", None): {}}
    for number, (name, model) in enumerate(models.items(), 1):
        own = found[escaped(name), None] = {"model_name": f"model-{number}"}
        found[escaped(name), NONE] = own
        for place, drafter in enumerate(model.drafters, 1):
            found[escaped(name), escaped(drafter)] = own | {"drafter": f"drafter-{place}"}
    return found


def _numbered(
    numbers: dict[tuple[str, str | None], _Labels], name: str, labels: _Labels
) -> _Labels | None:
    if name == _CACHE_SIZES:  # Routers read two of its many labels.
        labels = {key: value for key, value in labels.items() if key in _PLAIN}
    instead = numbers.get((labels.get("model_name", ""), labels.get("drafter")))
    return labels | instead if instead is not None and labels.keys() <= _PLAIN else None
