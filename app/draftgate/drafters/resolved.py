"""A config with its checkpoints read: what `serve`, `check`, `tune` and `verify` work from."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import MappingProxyType

from draftgate.config.schema import NONE, Config, Model
from draftgate.config.vllm.facts import target_vllm
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.checks.vllm_support import (
    check_known_target,
    check_options,
    check_target_split,
)
from draftgate.drafters.devices import check_devices
from draftgate.drafters.findings import Finding, Report
from draftgate.drafters.plan import Plan, check_target, name_drafter, plan_drafter, unpack_head
from draftgate.drafters.source import open_target


@dataclass(frozen=True)
class ResolvedModel:
    name: str
    model: Model
    plans: Mapping[str, Plan]
    """By declared drafter, and for `none`."""
    target_findings: tuple[Finding, ...]

    @property
    def declared_plans(self) -> dict[str, Plan]:
        return {drafter: self.plans[drafter] for drafter in self.model.drafters}

    @property
    def findings(self) -> tuple[Finding, ...]:
        plans = (*self.declared_plans.values(), self.plans[self.model.drafter])
        about_drafters = (finding for plan in plans for finding in plan.findings)
        return tuple(dict.fromkeys([*self.target_findings, *about_drafters]))


@dataclass(frozen=True)
class ResolvedConfig:
    """Two are equal if they would serve alike, and so are their models."""

    config: Config
    """With every drafter named."""
    models: Mapping[str, ResolvedModel]
    device_findings: tuple[Finding, ...]

    @property
    def findings(self) -> tuple[Finding, ...]:
        about_models = (finding for model in self.models.values() for finding in model.findings)
        return (*about_models, *self.device_findings)


def resolve_config(config: Config) -> ResolvedConfig:
    """Blocks while it reads the checkpoints. One that cannot be read gives a warning."""
    # In threads, so that a silent hub is waited for once and not once a model.
    with ThreadPoolExecutor(max_workers=8) as pool:
        models = {m.name: m for m in pool.map(resolve_entry, config.models, config.models.values())}
    named = config.model_copy(update={"models": {name: m.model for name, m in models.items()}})
    return ResolvedConfig(named, MappingProxyType(models), tuple(check_devices(named)))


def resolve_entry(name: str, model: Model) -> ResolvedModel:
    """One of a config's models, as it was written."""
    cache = CheckpointCache()
    return resolve_model(name, name_drafter(unpack_head(model, cache), cache), cache)


def resolve_model(name: str, model: Model, cache: CheckpointCache) -> ResolvedModel:
    report = Report(f"models.{name}.model")
    about_engine, vllm = Report(f"models.{name}.engine"), target_vllm(model.env)
    check_options(model.engine, vllm, about_engine)
    try:
        check_target(target := open_target(model, model.drafter, cache), report)
        check_known_target(target, vllm, report)
        if model.drafter == NONE:
            check_target_split(target, model.engine, about_engine)
    except Unreadable as failure:
        report.unread(failure)
    plans = {each: plan_drafter(name, model, each, cache) for each in (*model.drafters, NONE)}
    return ResolvedModel(
        name, model, MappingProxyType(plans), (*report.findings, *about_engine.findings)
    )
