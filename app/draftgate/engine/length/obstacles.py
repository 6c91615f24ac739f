"""Set-ups in which the proposal length cannot change while the engine runs, or lookup cannot."""

import argparse
import copy
from typing import Any, NamedTuple

from draftgate.host import installed

TABLE_KEY = "num_speculative_tokens_per_batch_size"
# vLLM's Mamba and short-convolution attention asserts that a captured graph has the full length.
# Gated delta networks, as in Qwen3.5, do not.
_MAMBA_TYPES = (
    *("mamba", "falcon_mamba", "falcon_h1", "nemotron_h", "jamba", "bamba", "zamba"),
    *("granitemoehybrid", "lfm", "zaya"),
)


class Obstacle(NamedTuple):
    reason: str
    allows_limits: bool = False
    """Whether a request can still lower its own length."""


def find_obstacle(args: argparse.Namespace) -> Obstacle | None:
    drafter = {key.replace("-", "_"): value for key, value in args.speculative_config.items()}
    if getattr(args, "scheduler_cls", None):
        return Obstacle("`scheduler_cls` is set, and draftgate needs that place for its own")
    if drafter.get("enable_adaptive_verification"):
        return Obstacle("`enable_adaptive_verification` has vLLM trim the proposals itself")
    for key in ("prefill_skip_draft_verification", "prefill_context_kv_only"):
        if drafter.get(key):
            return Obstacle(f"with `{key}`, vLLM verifies no drafts")
    if (
        getattr(args, "monokernel", False)
        or _option(args, "kernel_config", "monokernel")
        or _option(args, "additional_config", "decode_backend") == "latency_specialized"
    ):
        return Obstacle("`monokernel` runs one length only")
    if missing := _missing_hook():
        return Obstacle(f"this version of vLLM has no {missing}")
    if (ranks := getattr(args, "data_parallel_size", None) or 1) > 1:
        local = getattr(args, "data_parallel_size_local", None) in (None, ranks)
        ours = local or getattr(args, "nnodes", 1) > 1
        if not ours or getattr(args, "data_parallel_backend", None) == "ray":
            return Obstacle("data-parallel ranks that start elsewhere miss draftgate's settings")
        if not _ranks_are_independent(args):
            reason = "data-parallel ranks could deadlock on different lengths. Run replicas instead"
            return Obstacle(reason, allows_limits=True)
    if drafter.get(TABLE_KEY):
        return Obstacle(f"`{TABLE_KEY}` already sets the length", allows_limits=True)
    if not args.enforce_eager and _has_mamba_layers(args):
        reason = "vLLM captures graphs for Mamba layers at one length only"
        return Obstacle(reason, allows_limits=True)
    return None


def find_copy_obstacle(args: argparse.Namespace) -> str | None:
    """Why the engine's options allow no copy to take a draft's place."""
    if getattr(args, "watermark_config", None):
        return "a watermark ties the drafts to the drafter's probabilities"
    if (getattr(args, "prefill_context_parallel_size", None) or 1) > 1:
        return "under prefill context parallelism, vLLM reorders the drafts between ranks"
    return None


def _option(args: argparse.Namespace, group: str, name: str) -> Any:
    options = getattr(args, group, None)
    return options.get(name) if isinstance(options, dict) else getattr(options, name, None)


def _missing_hook() -> str | None:
    try:
        from vllm.config import SpeculativeConfig
        from vllm.v1.engine.core_client import AsyncMPClient

        import draftgate.engine.length.scheduler  # noqa: F401
    except ImportError as error:
        return f"`{error.name}` as draftgate knows it"
    hooks = {
        TABLE_KEY: TABLE_KEY in SpeculativeConfig.__dataclass_fields__,
        "call_utility_all_async": hasattr(AsyncMPClient, "call_utility_all_async"),
    }
    return next((f"`{name}`" for name, present in hooks.items() if not present), None)


def _ranks_are_independent(args: argparse.Namespace) -> bool:
    """From 0.35, vLLM lets the ranks of a dense model differ in length."""
    if installed.release(installed.vllm_version()) < (0, 35):
        return False
    try:
        model = _model_config(args)
        # A checkpoint in speculators format is not the model that will be served.
        return not model.is_moe and model.hf_config.model_type not in ("speculators", "eagle")
    except Exception:
        # vLLM reports a bad model itself in a moment, and a fixed length is always safe.
        return False


def _has_mamba_layers(args: argparse.Namespace) -> bool:
    try:
        return str(_model_config(args).hf_text_config.model_type).startswith(_MAMBA_TYPES)
    except Exception:
        return False  # vLLM reports a bad model itself in a moment.


def _model_config(args: argparse.Namespace) -> Any:
    import vllm

    return vllm.AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_model_config()
