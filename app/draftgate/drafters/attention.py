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
# With these, the model has attention code of its own, or vLLM sets the backend for it.
_NO_CHOICE = ("index_topk", "compress_ratios", "sparse_attention_config", "global_head_dim")


@dataclass(frozen=True)
class Backends:
    """The draft's is always named: whether it would inherit the target's varies by method."""

    target: str
    draft: str | None

    def given_to(self, drafter: Drafter) -> Drafter:
        own = {KEY: self.draft} if self.draft else {}
        return drafter.model_copy(update={"engine": drafter.engine | {KEY: self.target}, **own})


def other_backends(resolved: Resolution, declared: Drafter, report: Report) -> tuple[Backends, ...]:
    """None where the user or a recipe has chosen, or a checkpoint could not be read."""
    target, draft, engine = resolved.target, resolved.draft, resolved.engine
    config = as_mapping(engine.get("attention_config")) or {}
    chosen = (
        engine.get(KEY) or resolved.keys.get(KEY) or {"backend", "backend_per_kind"} & {*config}
    )
    learned = describe(resolved.method).learned
    if chosen or not installed.is_rocm_build() or not target or (learned and not draft):
        return ()
    facts = target_vllm(resolved.env).facts
    fitting = _fitting(target, resolved, facts, is_draft=False)
    for_draft = _fitting(draft, resolved, facts, is_draft=True) if draft else []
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
        report.note(_advice(default, others, is_auto=declared.num_speculative_tokens == AUTO))
    return others


def _advice(default: str, others: tuple[Backends, ...], *, is_auto: bool) -> str:
    names = ", ".join(each.target for each in others)
    advice = f"on ROCm, vLLM's default attention backend for this model is {default}."
    if best := next((each for each in others if each.target == FAVOURED), None):
        own = f" --speculative-config.{KEY} {best.draft}" if best.draft else ""
        if own and is_auto:  # That flag of vLLM's would leave the length to vLLM.
            own += " --spec-tokens auto"
        advice += f" Add --attention-backend {FAVOURED}{own}. {_EVIDENCE}"
    return f"{advice} `draftgate tune` compares the default with {names}."


def _fitting(
    checkpoint: Checkpoint, resolved: Resolution, facts: Facts, *, is_draft: bool
) -> list[str]:
    """In vLLM's order. The config cannot show all: vLLM may still refuse one as it starts."""
    text, engine = checkpoint.text, resolved.engine
    heads, width = checkpoint.count("num_attention_heads"), checkpoint.count("hidden_size")
    size = checkpoint.count("head_dim") or (heads and width and width // heads)
    if not size or any(text.get(key) for key in _NO_CHOICE):
        return []
    traits = _traits(checkpoint, resolved, facts, is_draft=is_draft)
    cache = (is_draft and resolved.keys.get("kv_cache_dtype")) or engine.get("kv_cache_dtype")
    gpu = hardware.amd_architecture() or _USUAL_GPU

    def fits(name: str, backend: Backend) -> bool:
        return (
            backend.mla == bool(text.get("kv_lora_rank"))
            and (size in backend.head_sizes or (backend.or_larger and size > backend.head_sizes[0]))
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
