"""What the engine's vLLM has no code for, or refuses, going by the facts taken from it."""

import os
import sys
from importlib.machinery import PathFinder
from typing import Any

from draftgate.config.facts import Judge, known
from draftgate.config.misspellings import key_fault, option_fault
from draftgate.drafters import formats
from draftgate.drafters.checkpoint import Checkpoint, Settings
from draftgate.drafters.devices import option_count
from draftgate.drafters.findings import Report
from draftgate.drafters.methods import describe, vllm_name
from draftgate.drafters.resolve import Resolution

# Keys were tried with one method of each family.
_TRIED_AS = {"eagle": "eagle3", "suffix": "ngram", "ngram_gpu": "ngram"}


def refuse(judge: Judge, report: Report, message: str) -> None:
    if judge.has_last_word:
        report.error(message)
    else:
        report.unchecked(f"{message} It goes to the installed vLLM, which may know more.")


def check_options(options: dict[str, Any], judge: Judge, report: Report) -> None:
    for name, value in options.items():
        if fault := option_fault(judge, name, value):
            refuse(judge, report, fault)


def check_known_target(target: Checkpoint, judge: Judge, report: Report) -> None:
    name = target.architecture
    if name and name not in judge.facts.models and not formats.declared_kind(target):
        report.unchecked(
            f"{judge.name} has no code of its own for {name}, the architecture of "
            f"{target.source}. It runs only if the Transformers backend or a plugin takes it."
        )


def check_agreement(resolved: Resolution, judge: Judge, report: Report) -> None:
    method = vllm_name(resolved.method)
    having = [facts.version for facts in known() if method in facts.methods]
    if having and method not in judge.facts.methods:
        advice = f"Choose another, or use vLLM {having[-1]}."
        refuse(judge, report, f"{judge.name} has no method {method}. {advice}")
        return
    if method == "suffix":
        _check_suffix(resolved, judge, report)
    _check_keys(resolved.keys, _TRIED_AS.get(method, method), judge, report)
    target, draft = resolved.target, resolved.draft
    if draft and resolved.method in judge.facts.carriers:
        _check_carrier(draft, resolved.method, judge, report)
    elif draft and draft is not target:
        _check_head(draft, resolved.method, judge, report)
    if target and draft and describe(method).taps and formats.uses_taps(draft):
        _check_states(target, resolved, judge, report)
    if target:
        check_target_split(target, resolved.engine, report)
    if draft:
        _check_sizes(resolved, draft, report)


def check_target_split(target: Checkpoint, options: dict[str, Any], report: Report) -> None:
    ranks = option_count(options, "tensor_parallel_size", 1)
    _check_split(target, ranks, "Change tensor_parallel_size", report)


def _check_split(checkpoint: Checkpoint, ranks: int, remedy: str, report: Report) -> None:
    if (heads := checkpoint.count("num_attention_heads")) and ranks > 0 and heads % ranks:
        report.error(
            f"the {heads} attention heads of {checkpoint.source} cannot be split over {ranks} "
            f"GPUs. {remedy}."
        )


def _check_suffix(resolved: Resolution, judge: Judge, report: Report) -> None:
    path = [*resolved.env.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    built_in = "suffix_decoding_corpus_tokens" in judge.facts.keys
    if not built_in and not PathFinder.find_spec("arctic_inference", path):
        report.unchecked(
            f"on {judge.name} the suffix method needs the arctic-inference package, which was not "
            "found. Install it, use vLLM 0.35, or select ngram."
        )


def _check_keys(keys: dict[str, Any], method: str, judge: Judge, report: Report) -> None:
    tried = {each for by_method in judge.facts.refusals.values() for each in by_method}
    for key, value in keys.items():
        if fault := key_fault(judge, key, value):
            refuse(judge, report, fault)
            continue
        refusals = judge.facts.refusals.get(f"{key}={value}") or judge.facts.refusals.get(key, {})
        if value is None or not (words := refusals.get(method)):
            continue
        if "method" in words and refusals.keys() < tried:
            refuse(judge, report, f"{judge.name} refuses this: {words.rstrip('.')}. Remove it.")
        # It may depend on the checkpoint, or on another key that is there.
        elif not any(other in words for other in keys.keys() - {key, "model"}):
            report.unchecked(f"{judge.name} may refuse '{key}' here: {words.rstrip('.')}.")


def _check_carrier(draft: Checkpoint, method: str, judge: Judge, report: Report) -> None:
    own = {draft.architecture, draft.config.word("model_type"), draft.text.word("model_type")}
    if method == "mtp" and not formats.mtp_layers(draft):
        return  # The fit check says that.
    if not own & judge.facts.carriers[method]:
        name = draft.architecture or draft.config.word("model_type")
        report.unchecked(
            f"{judge.name} has no {describe(method).title} code for {name}, the architecture of "
            f"{draft.source}. Unless a plugin adds it, choose another method."
        )


def _check_head(draft: Checkpoint, method: str, judge: Judge, report: Report) -> None:
    facts, name = judge.facts, draft.architecture
    if algorithm := formats.algorithm(draft):
        layers, taken = draft.text.word("model_type") or "llama", facts.speculators.get(algorithm)
        if taken is None or (taken and layers not in taken):
            what = f"{algorithm} heads" + f" of {layers} layers" * bool(taken)
            refuse(judge, report, f"{judge.name} cannot load {what}. Choose another checkpoint.")
        return
    loadable = facts.models if method == "draft_model" else facts.drafters.get(method)
    if loadable and name not in loadable:
        report.unchecked(
            f"{judge.name} has no {describe(method).title} code for "
            f"{name or 'a checkpoint with no `architectures`'}, which {draft.source} is. Unless a "
            "plugin adds it, choose another checkpoint."
        )


def _check_states(target: Checkpoint, resolved: Resolution, judge: Judge, report: Report) -> None:
    own_code = resolved.engine.get("model_impl") != "transformers"
    if own_code and target.architecture in judge.facts.without_states:
        refuse(
            judge,
            report,
            f"in {judge.name}, {target.architecture} gives no hidden states to "
            f"{describe(resolved.method).title}, and the start would fail after loading. "
            "Choose ngram, suffix or a draft model.",
        )


def _check_sizes(resolved: Resolution, draft: Checkpoint, report: Report) -> None:
    keys, ranks = Settings(resolved.keys), option_count(resolved.engine, "tensor_parallel_size", 1)
    own = keys.count("draft_tensor_parallel_size") or ranks
    if own not in (1, ranks):
        report.error(
            f"draft_tensor_parallel_size is {own}, but vLLM takes only 1 or the engine's "
            f"tensor_parallel_size, {ranks}. Change it."
        )
    elif draft is not resolved.target:
        _check_split(draft, own, "Set the drafter's draft_tensor_parallel_size to 1", report)
