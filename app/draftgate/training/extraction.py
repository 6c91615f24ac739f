"""The engine that gives hidden states: the user's, changed as far as vLLM's extraction needs."""

import json
from collections.abc import Mapping
from typing import Any

from draftgate.config.schema import Config, Drafter, only_model
from draftgate.drafters.checkpoints.checkpoint import Checkpoint
from draftgate.drafters.checks.quantisation import quantisation_of
from draftgate.drafters.context import context_of, token_count
from draftgate.drafters.devices import option_count
from draftgate.errors import ConfigError
from draftgate.measuring.requests import Defaults
from draftgate.messages.training import Extraction
from draftgate.prompts.records import Prompt, as_messages
from draftgate.training.head_spec import HeadSpec

ENGINE = "hidden-states"
FITTED = -1
"""As `max_model_len`: the longest that the memory holds."""
# Hidden states can take ten times a request's usual KV cache. This much takes up to 30 GiB.
_SURE_CONTEXT = 32_768
_TEMPLATE_TOKENS = 2048
# They would change or refuse what the trainer checks its logits by.
_LEFT_OUT = ("max_logprobs", "logprobs_mode")
_DTYPES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16"}


def layers_of(spec: HeadSpec) -> list[int]:
    return sorted({*spec.taps, spec.depth})


def extracting(
    config: Config, spec: HeadSpec, options: dict[str, Any], wanted: Extraction, undrafted: bool
) -> Config:
    """The config with vLLM's extraction in place of any drafter."""
    name, model = only_model(config)
    connector = {
        "kv_connector": "SampleConnector",
        "kv_connector_module_path": "draftgate.engine.hidden_states",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": wanted.model_dump(),
    }
    drafter = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers_of(spec)}},
    }
    worker = "draftgate.engine.target_layers.Worker"
    changes = {
        "drafter": ENGINE,
        "drafters": {ENGINE: Drafter.model_validate(drafter)},
        "engine": options | {"kv_transfer_config": connector, "worker_extension_cls": worker},
        "per_request_length": undrafted,
    }
    return config.model_copy(update={"models": {name: model.model_copy(update=changes)}})


def engine_options(served: Mapping[str, Any], target: Checkpoint) -> dict[str, Any]:
    kept = {key: value for key, value in served.items() if key not in _LEFT_OUT}
    return kept | _plain_cache(served, target) | _one_stage(served, target)


def context_for(
    served: Mapping[str, Any], target: Checkpoint, prompts: list[Prompt], defaults: Defaults
) -> int:
    """A `max_model_len` with room for each of the prompts that the server has room for."""
    limit = token_count(served.get("max_model_len")) or context_of(target)
    if not limit:
        return FITTED
    needed = min(limit, max(_most_tokens(prompt, defaults) or limit for prompt in prompts))
    return needed if needed <= _SURE_CONTEXT else FITTED


def _most_tokens(prompt: Prompt, defaults: Defaults) -> int | None:
    """A token is a byte at least. How many an image takes is unknown."""
    contents = (message.get("content") for message in as_messages(prompt.content))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    if any(isinstance(part, dict) and "text" not in part for part in parts):
        return None
    answer = prompt.settings.get("max_tokens") or defaults.max_tokens
    return len(json.dumps([prompt.content, prompt.settings])) + _TEMPLATE_TOKENS + int(answer)


def _plain_cache(served: Mapping[str, Any], target: Checkpoint) -> dict[str, str]:
    """A quantised cache would quantise the hidden states, which pass through it."""
    if not _names_cache(quantisation_of(target).values):
        return {"kv_cache_dtype": "auto"}
    # `auto` would be the checkpoint's. A name must be the model's own, and of 16 bits.
    sections = (served, target.text.values, target.config.values)
    names = (str(section.get(key)) for section in sections for key in ("dtype", "torch_dtype"))
    dtype = next((_DTYPES[name] for name in names if name in _DTYPES), "bfloat16")
    return {"kv_cache_dtype": dtype, "dtype": dtype}


def _names_cache(settings: Mapping[str, Any]) -> bool:
    return any(
        (key.startswith("kv_cache") and value) or (isinstance(value, dict) and _names_cache(value))
        for key, value in settings.items()
    )


def _one_stage(served: Mapping[str, Any], target: Checkpoint) -> dict[str, int]:
    """vLLM's extraction cannot run in a pipeline, so the same GPUs share each layer instead."""
    if (stages := option_count(served, "pipeline_parallel_size", 1)) == 1:
        return {}
    ranks = stages * option_count(served, "tensor_parallel_size", 1)
    if (heads := target.count("num_attention_heads") or ranks) % ranks:
        raise ConfigError(
            f"vLLM gives no hidden states under pipeline parallelism, and the {heads} attention "
            f"heads of {target.source} cannot be split over its {ranks} GPUs instead. Train with "
            "--pipeline-parallel-size 1 and a --tensor-parallel-size that divides them"
        )
    return {"tensor_parallel_size": ranks, "pipeline_parallel_size": 1}
