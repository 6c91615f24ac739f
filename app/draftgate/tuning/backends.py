"""On ROCm, `tune` measures each drafter again with each other attention backend that fits."""

from collections.abc import Collection

from draftgate.config.schema import Config
from draftgate.drafters.attention import Backends
from draftgate.drafters.resolved import ResolvedModel

NOTE = "Its speed-up includes what its attention backend gives with no drafter."


def variants(subject: ResolvedModel) -> dict[str, tuple[str, Backends]]:
    """By the new drafter's name: the declared one, and its backends."""
    found = {
        f"{drafter}-{backends.target.lower()}": (drafter, backends)
        for drafter, plan in subject.declared_plans.items()
        for backends in plan.other_backends
        if not plan.errors
    }
    # A config that an earlier run wrote declares its winner.
    return {name: each for name, each in found.items() if name not in subject.model.drafters}


def with_variants(config: Config, subject: ResolvedModel, names: Collection[str]) -> Config:
    """`config`, which also declares the variants among `names`."""
    model = config.models[subject.name]
    added = {
        name: backends.given_to(model.drafters[drafter])
        for name, (drafter, backends) in variants(subject).items()
        if name in names
    }
    model = model.model_copy(update={"drafters": model.drafters | added})
    return config.model_copy(update={"models": config.models | {subject.name: model}})
