"""What the engine's vLLM has no code for, refuses, or takes in an unexpected way."""

import os
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from typing import Any

from draftgate.config.flags.misspellings import key_fault, option_fault
from draftgate.config.schema import UNKNOWN
from draftgate.config.vllm.facts import TargetVllm, known, target_vllm
from draftgate.config.vllm.plugins import Addition
from draftgate.config.vllm.versions import NEWEST
from draftgate.drafters.checkpoints import formats
from draftgate.drafters.checkpoints.checkpoint import Checkpoint, Settings
from draftgate.drafters.devices import option_count
from draftgate.drafters.findings import Report
from draftgate.drafters.methods import METHODS, describe, vllm_name
from draftgate.drafters.source import Resolution
from draftgate.errors import nearest
from draftgate.host.installed import release

# Keys were tried with one method of each family.
_TRIED_AS = {"eagle": "eagle3", "suffix": "ngram", "ngram_gpu": "ngram"}

# In vLLM 0.32's order.
_PATH_WORDS = {"eagle-": "eagle", "eagle3": "eagle3", "dflash": "dflash", "dspark": "dspark"}
_LOSSY = {
    "synthetic": "accepts drafts at random, for benchmarks",
    "fly": "accepts some drafts that the target rejects",
}


def refuse(vllm: TargetVllm, report: Report, message: str, unless: Addition | None = None) -> None:
    """`unless` is what a plugin would have to add to make it right."""
    if doubt := vllm.doubt(unless):
        report.unchecked(f"{message} It goes to {doubt}.")
    else:
        report.error(message)


def check_options(options: dict[str, Any], vllm: TargetVllm, report: Report) -> None:
    for name, value in options.items():
        if fault := option_fault(vllm, name, value):
            refuse(vllm, report, fault.message, fault.unless)


def check_known_target(target: Checkpoint, vllm: TargetVllm, report: Report) -> None:
    name = target.architecture
    if name and name not in vllm.facts.models and not formats.declared_kind(target):
        report.unchecked(
            f"{vllm.name} has no code of its own for {name}, the architecture of "
            f"{target.source}. It runs only if the Transformers backend or a plugin takes it."
        )


def check_agreement(resolved: Resolution, vllm: TargetVllm, report: Report) -> None:
    method = vllm_name(resolved.method)
    # A dotted name is a class of the user's own.
    if method not in (*vllm.facts.methods, UNKNOWN) and "." not in method:
        _refuse_method(method, vllm, report)
        return
    if method == "suffix":
        _check_suffix(resolved, vllm, report)
    _check_keys(resolved.keys, _TRIED_AS.get(method, method), vllm, report)
    target, draft = resolved.target, resolved.draft
    if draft and resolved.method in vllm.facts.carriers:
        _check_carrier(draft, resolved.method, vllm, report)
    elif draft and draft is not target:
        _check_head(draft, resolved.method, vllm, report)
    if target and draft and describe(method).taps and formats.uses_taps(draft):
        _check_states(target, resolved, vllm, report)
    if target:
        check_target_split(target, resolved.engine, report)
    if draft:
        _check_sizes(resolved, draft, report)


def _refuse_method(method: str, vllm: TargetVllm, report: Report) -> None:
    if having := [facts.version for facts in known() if method in facts.methods]:
        advice = f"Choose another, or use vLLM {having[-1]}."
    elif meant := nearest(method, [*METHODS, *sorted(vllm.facts.methods)]):
        advice = f"Did you mean '{meant}'?"
    else:
        advice = f"Choose one of {', '.join(METHODS)}."
    refuse(vllm, report, f"{vllm.name} has no method {method}. {advice}", "method")


def check_target_split(target: Checkpoint, options: dict[str, Any], report: Report) -> None:
    ranks = option_count(options, "tensor_parallel_size", 1)
    _check_split(target, ranks, "Change tensor_parallel_size", report)


def _check_split(checkpoint: Checkpoint, ranks: int, remedy: str, report: Report) -> None:
    if (heads := checkpoint.count("num_attention_heads")) and ranks > 0 and heads % ranks:
        report.error(
            f"the {heads} attention heads of {checkpoint.source} cannot be split over {ranks} "
            f"GPUs. {remedy}."
        )


def _check_suffix(resolved: Resolution, vllm: TargetVllm, report: Report) -> None:
    path = [*resolved.env.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    built_in = "suffix_decoding_corpus_tokens" in vllm.facts.keys
    if not built_in and not PathFinder.find_spec("arctic_inference", path):
        report.unchecked(
            f"on {vllm.name} the suffix method needs the arctic-inference package, which was not "
            f"found. Install it, use vLLM {NEWEST.name}, or select ngram."
        )


def _check_keys(keys: dict[str, Any], method: str, vllm: TargetVllm, report: Report) -> None:
    tried = {each for by_method in vllm.facts.refusals.values() for each in by_method}
    for key, value in keys.items():
        if fault := key_fault(vllm, key, value):
            refuse(vllm, report, fault)
            continue
        refusals = vllm.facts.refusals.get(f"{key}={value}") or vllm.facts.refusals.get(key, {})
        if value is None or not (words := refusals.get(method)):
            continue
        if "method" in words and refusals.keys() < tried:
            refuse(vllm, report, f"{vllm.name} refuses this: {words.rstrip('.')}. Remove it.")
        # It may depend on the checkpoint, or on another key that is there.
        elif not any(other in words for other in keys.keys() - {key, "model"}):
            report.unchecked(f"{vllm.name} may refuse '{key}' here: {words.rstrip('.')}.")


def _check_carrier(draft: Checkpoint, method: str, vllm: TargetVllm, report: Report) -> None:
    own = {draft.architecture, draft.config.word("model_type"), draft.text.word("model_type")}
    if method == "mtp" and not formats.mtp_layers(draft):
        return  # The fit check says that.
    if not own & vllm.facts.carriers[method]:
        name = draft.architecture or draft.config.word("model_type")
        report.unchecked(
            f"{vllm.name} has no {describe(method).title} code for {name}, the architecture of "
            f"{draft.source}. Unless a plugin adds it, choose another method."
        )


def _check_head(draft: Checkpoint, method: str, vllm: TargetVllm, report: Report) -> None:
    facts, name = vllm.facts, draft.architecture
    if algorithm := formats.algorithm(draft):
        layers, taken = draft.text.word("model_type") or "llama", facts.speculators.get(algorithm)
        if taken is None or (taken and layers not in taken):
            what = f"{algorithm} heads" + f" of {layers} layers" * bool(taken)
            message = f"{vllm.name} cannot load {what}. Choose another checkpoint."
            refuse(vllm, report, message, "model")
        return
    loadable = facts.models if method == "draft_model" else facts.drafters.get(method)
    if loadable and name not in loadable:
        report.unchecked(
            f"{vllm.name} has no {describe(method).title} code for "
            f"{name or 'a checkpoint with no `architectures`'}, which {draft.source} is. Unless a "
            "plugin adds it, choose another checkpoint."
        )


def _check_states(
    target: Checkpoint, resolved: Resolution, vllm: TargetVllm, report: Report
) -> None:
    own_code = resolved.engine.get("model_impl") != "transformers"
    if own_code and target.architecture in vllm.facts.without_states:
        refuse(
            vllm,
            report,
            f"in {vllm.name}, {target.architecture} gives no hidden states to "
            f"{describe(resolved.method).title}, and the start would fail after loading. "
            "Choose ngram, suffix or a draft model.",
            "model",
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


def check_settings(resolved: Resolution, target: str, report: Report) -> None:
    keys = Settings(resolved.keys)
    if (verifier := keys.word("rejection_sample_method")) in _LOSSY:
        report.warning(
            f"the verifier is lossy: rejection_sample_method '{verifier}' {_LOSSY[verifier]}, so "
            "the output is not the target's. Remove it to keep the output."
        )
    shortest, longest = keys.count("prompt_lookup_min"), keys.count("prompt_lookup_max")
    if shortest and longest and shortest > longest:
        report.error(
            f"prompt_lookup_min is {shortest}, above prompt_lookup_max, {longest}. Lower it."
        )
    stages = option_count(resolved.engine, "pipeline_parallel_size", 1)
    if stages > 1 and vllm_version(resolved.env) == (0, 32):
        report.warning(
            "with pipeline parallelism, vLLM 0.32 cannot start a drafter under Model Runner V1, "
            "which it uses on a CPU and wherever its log says so. Use tensor parallelism alone, "
            f"or vLLM {NEWEST.name}."
        )
    if resolved.method in ("mtp", "gemma4_mtp", "draft_model"):
        _check_path(resolved, keys.word("model") or target, report)


def _check_path(resolved: Resolution, path: str, report: Report) -> None:
    word = next((word for word in _PATH_WORDS if word in path.lower()), None)
    if word is None or (version := vllm_version(resolved.env)) is None or version >= (0, 35):
        return
    say = report.error if version == (0, 32) else report.warning
    say(
        f"{path} has '{word}' in it, so vLLM 0.32 would run it as {_PATH_WORDS[word]} although the "
        f"method is {resolved.method}. Use a path without that word (a symbolic link will do), or "
        f"vLLM {NEWEST.name}."
    )


def vllm_version(env: Mapping[str, str]) -> tuple[int, int] | None:
    """The version that an engine with this environment would import, if any."""
    installed = target_vllm(env).installed
    return release(installed) if installed else None
