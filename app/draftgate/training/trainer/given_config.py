"""The config of a head to continue, as speculators needs it and with vLLM's defaults."""

from typing import Any

from draftgate.errors import ConfigError
from draftgate.messages.training import Job

Settings = dict[str, Any]
_NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_NOT_OF_A_LAYER = (
    "architectures",
    "auto_map",
    "torch_dtype",
    "quantization_config",
    "pad_token_id",
)


def trainers_config(given: Settings, job: Job, *, has_qk_norms: bool) -> Settings:
    is_theirs = "speculators_model_type" in given
    source = given["transformer_layer_config"] if is_theirs else given
    layer = {key: value for key, value in source.items() if key not in _NOT_OF_A_LAYER}
    layer |= {"model_type": "qwen3" if has_qk_norms else "llama", "dtype": "float32"}
    layer["rope_parameters"] = _rope(layer, job)
    layer.setdefault("vocab_size", job.layout["vocab_size"])
    if job.method == "eagle3":
        # In this format alone, vLLM has the first of them on unless told.
        flags = {"norm_before_residual": is_theirs} | given | (given.get("eagle_config") or {})
        own = {key: bool(flags.get(key)) for key in _NORMS}
        settings = own | {"eagle_aux_hidden_state_layer_ids": job.taps}
    else:
        settings = _block(given, layer, is_theirs) | {"aux_hidden_state_layer_ids": job.taps}
    return settings | {
        "speculators_model_type": job.method,
        "transformer_layer_config": layer,
        "draft_vocab_size": given.get("draft_vocab_size") or layer["vocab_size"],
        "dtype": "float32",
        "speculators_config": {
            "algorithm": job.method,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "default_proposal_method": "greedy",
            "verifier": {},
        },
    }


def _rope(layer: Settings, job: Job) -> Settings:
    """For text, M-RoPE is the plain kind."""
    rope: Settings = {
        "rope_theta": layer.pop("rope_theta", None) or 10_000.0,
        "partial_rotary_factor": layer.pop("partial_rotary_factor", None) or 1.0,
        **(layer.pop("rope_scaling", None) or {}),
        **(layer.get("rope_parameters") or {}),
    }
    kind = rope.get("rope_type") or rope.get("type")
    rope = {key: value for key, value in rope.items() if key != "type" and "mrope" not in key}
    is_plain, is_partial = kind in (None, "default", "mrope"), rope["partial_rotary_factor"] != 1
    if is_partial and job.method == "dflash":
        raise ConfigError(
            "--from rotates only a part of each attention head (partial_rotary_factor), which "
            "speculators' DFlash cannot do. Leave out --from to train a new head"
        )
    if is_plain and is_partial:
        # transformers' Llama heeds the share only in a scaled kind.
        return rope | {"rope_type": "linear", "factor": 1.0}
    return rope | {"rope_type": "default" if is_plain else kind}


def _block(given: Settings, layer: Settings, is_theirs: bool) -> Settings:
    own = given | (given.get("dflash_config") or {})
    non_causal = given.get("sliding_window_non_causal", True)
    if not is_theirs:
        slides = "sliding_attention" in (layer.get("layer_types") or ())
        non_causal = not own.get("causal", slides)
        if own.get("use_swa") and not slides:
            layer["layer_types"] = ["sliding_attention"] * layer["num_hidden_layers"]
        if window := own.get("swa_window_size") or layer.get("sliding_window"):
            layer |= {"sliding_window": window, "use_sliding_window": True}
    return {
        "block_size": own.get("block_size") or 8,
        "mask_token_id": own.get("mask_token_id"),
        "sample_from_anchor": bool(own.get("sample_from_anchor")),
        "sliding_window_non_causal": non_causal,
    }
