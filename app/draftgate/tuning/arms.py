"""The engines that a run compares, all made from the user's one config."""

import re
from typing import Any

from draftgate.config.dump import digest
from draftgate.config.schema import NONE, Config, Drafter, Model, only_model
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.plan import Plan, plan_drafter
from draftgate.drafters.resolved import ResolvedModel
from draftgate.messages.variables import SELECTIVE
from draftgate.speculation.setting import AUTO
from draftgate.tuning.results import SUFFIX_CACHE, Arm, OptionChange, Recommendation

_SECRET = re.compile(r"(^|_)(token|key|secret|password|credentials?)$|secret", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def arm_for(subject: ResolvedModel, drafter: str, lengths: tuple[int, ...] | None) -> Arm:
    """What to measure for a drafter: `lengths`, or else those that its `auto` would try."""
    name, model = subject.name, subject.model
    if drafter == NONE:
        identity = [model.model, model.engine, model.env, model.devices]
        return Arm(name=NONE, method=NONE, digest=digest(identity), lengths=[0])
    declared = model.drafters[drafter]
    own, cache = declared.num_speculative_tokens, CheckpointCache()

    def varied(**settings: Any) -> Plan:
        return plan_drafter(name, _with(model, drafter, **settings), drafter, cache)

    plan = subject.plans[drafter]
    on_auto = plan if own == AUTO else varied(num_speculative_tokens=AUTO)
    if own is None:
        plan = on_auto
    arm = Arm(
        name=drafter,
        method=declared.method or "unknown",
        digest=digest([declared.model_dump(exclude=_unset(declared)), lengths]),
        notes=[finding.message for finding in plan.findings if finding.level == "warning"],
    )
    if plan.speculation is None or plan.errors:
        return arm  # Its start will fail, and say why.
    if not lengths:
        offered = on_auto.speculation
        lengths = (*(offered.candidates if offered else ()), own if isinstance(own, int) else 0)
    arm.method = plan.speculation.method
    arm.speculative_config = plan.speculation.vllm_config
    arm.changes = option_changes(subject.plans[NONE], plan)
    if any(lengths):
        arm.candidates = sorted({0, *lengths})
        # Length 0 drafts nothing, so at best it matches the baseline.
        arm.lengths = [*arm.candidates[1:], AUTO]
        # Some drafters limit the longest length, as to a multiple of their MTP layers.
        arm.needs_longer = [
            length
            for length in arm.candidates[1:-1]
            if varied(num_speculative_tokens=length, candidate_lengths=None).errors
        ]
    else:
        arm.lengths = [plan.speculation.default_length]
    return arm


def _unset(declared: Drafter) -> set[str]:
    """Left out of the digest, so that a folder stays valid for a config that never names them."""
    return {key for key in ("lookup", "lookup_length", "updates") if getattr(declared, key) is None}


def option_changes(baseline: Plan, arm: Plan) -> list[OptionChange]:
    changes = []
    for section, theirs, ours in (
        ("engine", baseline.engine, arm.engine),
        ("env", baseline.env, arm.env),
    ):
        for key in sorted({*theirs, *ours}):
            old, new = theirs.get(key), ours.get(key)
            if old != new:
                old, new = _shown(key, old), _shown(key, new)
                changes.append(OptionChange(option=f"{section}.{key}", baseline=old, value=new))
    return changes


def holds_secret(config: Config) -> bool:
    return any(
        _shown(key, value) != value
        for model in config.models.values()
        for drafter in (NONE, *model.drafters)
        for key, value in (model.engine_options(drafter) | model.environment(drafter)).items()
    )


def _shown(key: str, value: Any) -> Any:
    if value and _SECRET.search(key):
        return "(hidden)"
    return _URL_LOGIN.sub("(hidden)", value) if isinstance(value, str) else value


def alone(config: Config, drafter: str) -> Config:
    """The config with this drafter and no other, so that another's fault cannot stop it."""
    name, model = only_model(config)
    kept = {key: value for key, value in model.drafters.items() if key == drafter}
    engine = model.engine
    if drafter == NONE:
        # The output check reads the baseline's logprobs, which these would limit or transform.
        engine = {k: v for k, v in engine.items() if k not in ("max_logprobs", "logprobs_mode")}
    model = model.model_copy(update={"drafter": drafter, "drafters": kept, "engine": engine})
    return config.model_copy(update={"models": {name: model}, "tenants": {}})


def for_sweep(config: Config, arm: Arm) -> Config:
    """The config that starts an arm with all its lengths declared."""
    config = alone(config, arm.name)
    name, model = only_model(config)
    if arm.candidates:
        own = model.drafters[arm.name].num_speculative_tokens
        # The declared length is what the engine keeps where lengths cannot change live.
        first = own if own in arm.candidates else AUTO
        candidates = tuple(arm.candidates)
        model = _with(model, arm.name, num_speculative_tokens=first, candidate_lengths=candidates)
    return config.model_copy(update={"models": {name: _without_suffix_memory(model, arm)}})


def for_confirmation(config: Config, arm: Arm, winner: Recommendation) -> Config:
    """The config that is written for this winner, but for suffix's memory of what is measured."""
    name, model = only_model(config)
    model = _without_suffix_memory(with_winner(model, arm, winner), arm)
    return config.model_copy(update={"models": {name: model}})


def _without_suffix_memory(model: Model, arm: Arm) -> Model:
    """Measurements share prompts, so suffix would draft each answer from its own earlier copy."""
    if arm.warmed_on:
        return _with(model, arm.name, env={**model.drafters[arm.name].env, SELECTIVE: "1"})
    return _with(model, arm.name, **{SUFFIX_CACHE: 0}) if arm.method == "suffix" else model


def with_winner(model: Model, arm: Arm, winner: Recommendation) -> Model:
    if winner.drafter != NONE:
        # A stored recommendation may name no candidates: its `auto` had all of the sweep's.
        kept = winner.candidate_lengths or (arm.candidates if winner.length == AUTO else None)
        model = _with(model, arm.name, num_speculative_tokens=winner.length, candidate_lengths=kept)
    return model.model_copy(update={"drafter": winner.drafter})


def _with(model: Model, drafter: str, **settings: Any) -> Model:
    changed = Drafter.model_validate(model.drafters[drafter].model_dump() | settings)
    return model.model_copy(update={"drafters": {**model.drafters, drafter: changed}})
