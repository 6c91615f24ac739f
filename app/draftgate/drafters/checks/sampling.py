"""A server's default sampling settings that its vLLM refuses beside a drafter."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftgate.config.fields import overlay
from draftgate.config.schema import NONE, Model
from draftgate.config.vllm.facts import TargetVllm, target_vllm
from draftgate.config.vllm.versions import NEWEST
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache, Settings
from draftgate.drafters.checkpoints.files import LocalFiles, Unreadable
from draftgate.drafters.findings import Report

_OVERRIDE = "override_generation_config"
# Of the fields that a drafter rules out, the one for which a server can have a default.
_DEFAULTABLE = "min_p"
_NEGLIGIBLE = 1e-5


def refused_default(model: Model, drafter: str, cache: CheckpointCache) -> str | None:
    """Where the default comes from, if the engine with a drafter would refuse it."""
    options, env = model.engine_options(drafter), model.environment(drafter)
    if _DEFAULTABLE not in target_vllm(env).facts.refused_sampling:
        return None
    if _DEFAULTABLE in (override := _override(options)):
        return _OVERRIDE if _is_on(override[_DEFAULTABLE]) else None
    if (chosen := str(options.get("generation_config", "auto"))) == "vllm":
        return None
    with suppress(Unreadable, ValueError, TypeError):
        if chosen == "auto":
            source = str(options.get("hf_config_path") or model.model)
            config = cache.open(source, options, env, options.get("revision")).generation_config()
        else:
            data = LocalFiles(Path(chosen)).read("generation_config.json") or b"{}"
            source, config = chosen, Settings(dict(json.loads(data)))
        if _is_on(config.get(_DEFAULTABLE)):
            return f"generation_config.json of {source}"
    return None


def check_defaults(
    model: Model, drafter: str, cache: CheckpointCache, vllm: TargetVllm, report: Report
) -> None:
    if origin := refused_default(model, drafter, cache):
        (report.error if vllm.is_certain else report.warning)(
            f"{origin} sets {_DEFAULTABLE}, which {vllm.name} refuses beside a drafter: every "
            f"request that samples and leaves it unset would get a 400. Add "
            f"--override-generation-config.{_DEFAULTABLE} 0, or use vLLM {NEWEST.name}."
        )


def without_refused_default(model: Model, drafter: str = NONE) -> Model:
    """With the default turned off for one drafter's engine, or for every engine of the model."""

    def off(options: dict[str, Any]) -> dict[str, Any]:
        return overlay(options, {_OVERRIDE: {_DEFAULTABLE: 0}})

    drafters = {
        name: each.model_copy(update={"engine": off(each.engine)})
        if name == drafter or (drafter == NONE and _OVERRIDE in each.engine)
        else each
        for name, each in model.drafters.items()
    }
    engine = off(model.engine) if drafter == NONE else model.engine
    return model.model_copy(update={"engine": engine, "drafters": drafters})


def _override(options: dict[str, Any]) -> dict[str, Any]:
    value = options.get(_OVERRIDE, {})
    with suppress(ValueError, TypeError):
        return dict(json.loads(value) if isinstance(value, str) else value)
    return {}


def _is_on(value: object) -> bool:
    return isinstance(value, int | float) and value > _NEGLIGIBLE
