"""The attention backends that a drafter could run with on ROCm, in place of vLLM's default."""

import os
from dataclasses import dataclass

from draftgate.config.fields import as_mapping
from draftgate.config.schema import Drafter
from draftgate.config.vllm.facts import Backend, Facts, Trait, target_vllm
from draftgate.drafters.checkpoints.checkpoint import Checkpoint
from draftgate.drafters.checks.media import takes_media
from draftgate.drafters.devices import option_count
from draftgate.drafters.findings import Report
from draftgate.drafters.methods import describe
from draftgate.drafters.source import Resolution
from draftgate.host import hardware, installed
from draftgate.speculation.setting import AUTO

KEY = "attention_backend"
FAVOURED = "ROCM_AITER_FA"
_EVIDENCE = "It about doubled EAGLE-3's throughput on MI300X in vLLM issue 46596."
_USUAL_GPU = "gfx942"
"""An MI300X, for a check in a container that was given no GPU."""
# With these, the model has attention code of its own.
_OWN_ATTENTION = ("index_topk", "compress_ratios", "sparse_attention_config")


@dataclass(frozen=True)
class Backends:
    """The draft's is always named: whether it would inherit the target's varies by method."""

    target: str
    draft: str | None

    def given_to(self, drafter: Drafter) -> Drafter:
        own = {KEY: self.draft} if self.draft else {}
        return drafter.model_copy(update={"engine": drafter.engine | {KEY: self.target}, **own})


def other_backends(resolved: Resolution, declared: Drafter, report: Report) -> tuple[Backends, ...]:
    """Empty where the user or a recipe has chosen, or a checkpoint could not be read."""
    target, draft, engine = resolved.target, resolved.draft, resolved.engine
    method = describe(resolved.method)
    if not installed.is_rocm_build() or not target or (method.learned and not draft):
        return ()
    facts = target_vllm(resolved.env).facts
    fitting = _fitting(target, resolved, facts, is_draft=False)
    for_draft = _fitting(draft, resolved, facts, is_draft=True) if draft else []
    config = as_mapping(engine.get("attention_config")) or {}
    named = str(engine.get(KEY) or config.get("backend") or "").upper()
    named_for_draft = str(resolved.keys.get(KEY) or "").upper()
    for what, name, fit in (("target", named, fitting), ("draft", named_for_draft, for_draft)):
        if fit and name in facts.rocm_backends and name not in fit:
            report.warning(
                f"the attention backend {name} does not seem to fit the {what} with these options "
                f"on this GPU, and vLLM would then not start. Name one of {', '.join(fit)}."
            )
    is_auto = declared.num_speculative_tokens == AUTO
    if method.block and named in for_draft and not named_for_draft:
        report.note(
            f"{method.title} does not take the target's attention backend. To give it {named} "
            f"too, add {_draft_flags(named, is_auto=is_auto)}, or the drafter's key `{KEY}`."
        )
    # With two sizes of head, vLLM sets the backend itself.
    if named or named_for_draft or config.get("backend_per_kind") or len(_head_sizes(target)) > 1:
        return ()
    aiter = resolved.env.get("VLLM_ROCM_USE_AITER", os.environ.get("VLLM_ROCM_USE_AITER", ""))
    is_asked = aiter.lower() in ("1", "true")
    default = next((n for n in fitting if is_asked or not facts.rocm_backends[n].opt_in), None)
    if not default or (draft and not for_draft):
        return ()
    others = tuple(
        Backends(name, next((n for n in (name, FAVOURED, *for_draft) if n in for_draft), None))
        for name in fitting
        if name != default
    )
    if others:
        report.note(_advice(default, others, is_auto=is_auto))
    return others


def _advice(default: str, others: tuple[Backends, ...], *, is_auto: bool) -> str:
    names = ", ".join(each.target for each in others)
    advice = f"on ROCm, vLLM's default attention backend for this model is {default}."
    if best := next((each for each in others if each.target == FAVOURED), None):
        flags, places = f"--attention-backend {FAVOURED}", "under `engine`"
        if best.draft:
            flags += f" {_draft_flags(best.draft, is_auto=is_auto)}"
            places += " and on the drafter"
        advice += f" Add {flags}, or in a config file, `{KEY}` {places}. {_EVIDENCE}"
    return f"{advice} `draftgate tune` compares the default with {names}."


def _draft_flags(name: str, *, is_auto: bool) -> str:
    # Alone, that flag of vLLM's would leave the length to vLLM.
    return f"--speculative-config.{KEY} {name}" + " --spec-tokens auto" * is_auto


def _head_sizes(checkpoint: Checkpoint) -> set[int]:
    heads, width = checkpoint.count("num_attention_heads"), checkpoint.count("hidden_size")
    usual = checkpoint.count("head_dim") or (heads and width and width // heads)
    return {size for size in (usual, checkpoint.count("global_head_dim")) if size}


def _fitting(
    checkpoint: Checkpoint, resolved: Resolution, facts: Facts, *, is_draft: bool
) -> list[str]:
    """In vLLM's order. The config cannot show all: vLLM may still refuse one as it starts."""
    text, engine = checkpoint.text, resolved.engine
    sizes = _head_sizes(checkpoint)
    if not sizes or any(text.get(key) for key in _OWN_ATTENTION):
        return []
    traits = _traits(checkpoint, resolved, facts, is_draft=is_draft)
    cache = (is_draft and resolved.keys.get("kv_cache_dtype")) or engine.get("kv_cache_dtype")
    gpu = hardware.amd_architecture() or _USUAL_GPU

    def fits(name: str, backend: Backend) -> bool:
        return (
            backend.mla == bool(text.get("kv_lora_rank"))
            and (
                min(sizes) >= backend.head_sizes[0]
                if backend.or_larger
                else sizes <= {*backend.head_sizes}
            )
            # On a GPU, `auto` is always a 16-bit type.
            and (engine.get("dtype") not in ("float", "float32") or "float32" in backend.dtypes)
            and (cache or "auto") in backend.kv_cache_dtypes
            and traits <= backend.traits
            and (not backend.gpus or gpu in backend.gpus)
            and ("AITER" not in name or bool(installed.version("amd-aiter")))
        )

    return [name for name, backend in facts.rocm_backends.items() if fits(name, backend)]


def _traits(
    checkpoint: Checkpoint, resolved: Resolution, facts: Facts, *, is_draft: bool
) -> set[Trait]:
    text, engine, kind = checkpoint.text, resolved.engine, checkpoint.config.word("model_type")
    both_ways = (
        kind in facts.media_prefix_types
        or checkpoint.config.get("is_mm_prefix_lm")
        or text.get("use_bidirectional_attention") == "vision"
    )
    asked: dict[Trait, object] = {
        "has_sink": kind == "gpt_oss" or any(v for k, v in text.values.items() if "sink" in k),
        "has_sliding_window": text.get("use_sliding_window") is not False
        and text.get("sliding_window"),
        "use_mm_prefix": both_ways and takes_media(engine, ["image"]),
        "use_non_causal": is_draft and describe(resolved.method).block,
        "use_kv_connector": engine.get("kv_transfer_config"),
        "use_dcp": option_count(engine, "decode_context_parallel_size", 1) > 1,
        "use_adaptive_verification": resolved.keys.get("enable_adaptive_verification"),
    }
    return {trait for trait, value in asked.items() if value}
