"""Turns a declared drafter into what an engine starts with, and checks it on the way."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftgate.config.schema import NONE, UNKNOWN, UNNAMED, Drafter, Model
from draftgate.config.vllm.facts import target_vllm
from draftgate.drafters.attention import Backends, other_backends
from draftgate.drafters.checkpoints import formats
from draftgate.drafters.checkpoints.checkpoint import Checkpoint, CheckpointCache
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.checks.fit import Pairing, check_fit
from draftgate.drafters.checks.media import check_front_end
from draftgate.drafters.checks.memory import check_history, check_reserve
from draftgate.drafters.checks.vllm_support import (
    check_agreement,
    check_known_target,
    check_options,
    check_settings,
)
from draftgate.drafters.findings import Finding, Report, errors_in
from draftgate.drafters.lengths import check_lengths, choose_lengths
from draftgate.drafters.lookup import plan_lookup
from draftgate.drafters.methods import canonical, describe, vllm_name
from draftgate.drafters.source import Resolution, open_target
from draftgate.messages.launch import Speculation
from draftgate.speculation.setting import AUTO

UPDATABLE = ("eagle3", "dflash")
_NGRAM_WINDOW = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}


@dataclass(frozen=True)
class Plan:
    speculation: Speculation | None
    """None without a drafter, or when errors leave nothing to run."""
    engine: dict[str, Any]
    env: dict[str, str]
    findings: tuple[Finding, ...]
    checked: bool = True
    """False if the fit is unknown, since a checkpoint could not be inspected."""
    other_backends: tuple[Backends, ...] = ()
    """On ROCm, those that fit beside vLLM's default."""

    @property
    def errors(self) -> tuple[Finding, ...]:
        return errors_in(self.findings)


def plan_drafter(name: str, model: Model, drafter: str, cache: CheckpointCache) -> Plan:
    """Blocks while it reads the checkpoints. One that cannot be read gives a warning."""
    about_target = Report(f"models.{name}.model")
    options, env = model.engine_options(drafter), model.environment(drafter)
    with suppress(Unreadable):
        check_front_end(open_target(model, drafter, cache), options, env, about_target)
    if drafter == NONE:
        return Plan(None, options, env, tuple(about_target.findings))
    declared = model.drafters[drafter]
    report = Report(f"models.{name}.drafters.{drafter}")
    resolved = Resolution(model, drafter, declared, cache, report)
    method, draft, known = resolved.method, resolved.draft, describe(resolved.method)

    vllm = target_vllm(resolved.env)
    if resolved.target:
        check_known_target(resolved.target, target_vllm(model.env), about_target)
    if known.learned:
        if resolved.target_failure:
            about_target.unread(resolved.target_failure)
        elif resolved.target and check_target(resolved.target, about_target) and draft:
            pair = Pairing(method, resolved.target, draft, resolved.engine, resolved.keys)
            check_fit(pair, report)
    if draft and draft is not resolved.target:
        _check_encoding(draft, report)
    if declared.updates and method not in (*UPDATABLE, UNKNOWN):
        report.error(f"`updates` is for {' and '.join(UPDATABLE)} heads, not {method}. Remove it.")
    check_settings(resolved, model.model, report)
    check_options(declared.engine, vllm, report)
    check_agreement(resolved, vllm, report)
    if (
        known.vllm_decides
        and declared.num_speculative_tokens == AUTO
        and not declared.candidate_lengths
    ):
        report.note(f"vLLM chooses the length of {method}. Give candidate_lengths to use `auto`.")
        declared = declared.model_copy(update={"num_speculative_tokens": None})
    lengths = choose_lengths(declared, method, draft)
    check_lengths(declared, lengths, method, draft, report)
    lookup = plan_lookup(resolved, declared, lengths, report)
    check_reserve(resolved, declared, lengths, report, lookup.length)
    if lookup.may_search:
        check_history(resolved, report)

    length, keys = declared.num_speculative_tokens, resolved.keys
    unsaid = vllm.facts.refusals.get("num_speculative_tokens=None", {})
    needs_length = known.needs_length or ("mtp" in unsaid and draft and draft is resolved.target)
    if length is None and needs_length and not lengths.candidates:
        report.error(
            f"vLLM has no default length for {method}. Set num_speculative_tokens (--spec-tokens) "
            f"to `auto` or a number, such as {lengths.default}."
        )
    if method == "ngram" and length is not None and all(keys.get(k) is None for k in _NGRAM_WINDOW):
        keys = keys | _NGRAM_WINDOW
    speculation = Speculation(
        method=method,
        learned=known.learned,
        vllm_config=keys if method == UNKNOWN else {"method": vllm_name(method), **keys},
        length=length,
        default_length=lengths.default,
        candidates=lengths.candidates,
        lookup=lookup.wanted,
        lookup_length=lookup.length,
        no_copies=lookup.no_copies,
        updates=declared.updates,
    )
    backends = other_backends(resolved, declared, report)
    return Plan(
        speculation if resolved.runnable else None,
        resolved.engine,
        resolved.env,
        (*about_target.findings, *report.findings),
        checked=about_target.complete and report.complete and bool(draft or not known.learned),
        other_backends=backends,
    )


def check_target(target: Checkpoint, report: Report) -> bool:
    """Whether this checkpoint can be served as a model."""
    _check_encoding(target, report)
    kind = formats.declared_kind(target)
    if kind and kind.certain:
        report.error(
            f"{target.source} is a {kind.method} drafter, not a model to serve: {kind.evidence}. "
            "Name the model it was trained for, and give this one with --spec-model."
        )
        return False
    return True


def name_drafter(model: Model, cache: CheckpointCache) -> Model:
    """Names a drafter that was written in place with no method after its checkpoint's."""
    declared = model.drafters.get(UNNAMED)
    if declared is None or declared.method:
        return model
    method = Resolution(model, UNNAMED, declared, cache, Report("")).method
    if method in (UNKNOWN, NONE, *model.drafters) or not method.isidentifier():
        return model
    drafters = {method if key == UNNAMED else key: value for key, value in model.drafters.items()}
    selected = method if model.drafter == UNNAMED else model.drafter
    return model.model_copy(update={"drafters": drafters, "drafter": selected})


def unpack_head(model: Model, cache: CheckpointCache) -> Model:
    """A head in speculators' format names its target, and vLLM would serve it with no choice.

    So that target becomes the model, and the head one of its drafters.
    """
    try:
        head = open_target(model, NONE, cache)
    except Unreadable:
        return model
    if not (target := formats.named_target(head)):
        return model
    method, drafters = formats.identify(head).method, dict(model.drafters)
    for name, each in model.drafters.items():
        if canonical(each.method or UNKNOWN) in (method, UNKNOWN) and each.model in (
            None,
            head.source,
        ):
            length = each.num_speculative_tokens
            own = {"model": head.source, "method": None if name == UNNAMED else method}
            own_length = formats.stated_length(head) if length is None else length
            drafters[name] = each.model_copy(update=own | {"num_speculative_tokens": own_length})
    if not any(each.model == head.source for each in drafters.values()):
        drafters.setdefault(method, Drafter(method=method, model=head.source))
    selected = model.drafter if "drafter" in model.model_fields_set else method
    return model.model_copy(update={"model": target, "drafters": drafters, "drafter": selected})


def _check_encoding(checkpoint: Checkpoint, report: Report) -> None:
    if not checkpoint.is_plain_utf8:
        report.warning(
            f"config.json of {checkpoint.source} has a byte-order mark or is not UTF-8, which "
            "vLLM's loader refuses. Save it as plain UTF-8."
        )
