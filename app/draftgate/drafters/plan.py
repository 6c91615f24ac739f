"""Turns a declared drafter into what an engine starts with."""

from dataclasses import dataclass
from typing import Any

from draftgate.config.launch import Speculation
from draftgate.config.schema import AUTO, NONE, Config, Model
from draftgate.drafters.findings import Finding, errors_in


@dataclass(frozen=True)
class Plan:
    speculation: Speculation | None
    engine: dict[str, Any]
    env: dict[str, str]
    findings: tuple[Finding, ...]

    @property
    def errors(self) -> tuple[Finding, ...]:
        return errors_in(self.findings)


def plan_drafter(name: str, model: Model, drafter: str) -> Plan:
    engine, env = model.engine_options(drafter), model.environment(drafter)
    if drafter == NONE:
        return Plan(None, engine, env, ())
    declared = model.drafters[drafter]
    method = declared.method or "draft_model"
    config = {"method": "mtp" if method == "gemma4_mtp" else method, **declared.vllm_keys}
    if declared.model:
        config["model"] = declared.model
    length = declared.num_speculative_tokens
    if method == "ngram" and length is not None and not any("lookup" in key for key in config):
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    candidates = declared.candidate_lengths or ((0, 1, 2, 4, 8) if length == AUTO else ())
    if candidates and isinstance(length, int):
        candidates = tuple(sorted({*candidates, length}))
    speculation = Speculation(
        method=method,
        learned=method not in ("ngram", "suffix"),
        vllm_config=config,
        length=length,
        default_length=max((c for c in candidates if 0 < c <= 4), default=max(candidates or [4])),
        candidates=candidates,
    )
    return Plan(speculation, engine, env, ())


def name_drafters(config: Config) -> Config:
    return config
