"""The released view of a resolved config."""

from dataclasses import dataclass

from draftgate.config.schema import Config
from draftgate.drafters.findings import Finding
from draftgate.drafters.plan import Plan
from draftgate.drafters.resolved import resolve_config


@dataclass(frozen=True)
class Survey:
    plans: dict[str, dict[str, Plan]]
    """By model, then by declared drafter."""
    findings: list[Finding]


def survey(config: Config) -> Survey:
    resolved = resolve_config(config)
    # Under the names that `config` has for them.
    plans = {
        name: dict(zip(config.models[name].drafters, model.declared_plans.values(), strict=True))
        for name, model in resolved.models.items()
    }
    return Survey(plans, list(resolved.findings))
