"""Run under a vLLM: reads hybrid targets as JSON, and prints the bytes of one layer's state."""

import json
import sys
from types import SimpleNamespace

import torch
from vllm.config import CacheConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.model_executor.models.registry import ModelRegistry
from vllm.v1.kv_cache_interface import MambaSpec

# Qwen3.5's module needs torchvision, which the CPU set-up hides.
SAME_LAYERS = {"Qwen3_5ForConditionalGeneration": "Qwen3NextForCausalLM"}


def state_bytes(architecture, text, engine, length):
    hf_config = SimpleNamespace(**text)
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            hf_config=hf_config,
            hf_text_config=hf_config,
            dtype=getattr(torch, engine.pop("dtype", "bfloat16")),
        ),
        parallel_config=SimpleNamespace(tensor_parallel_size=engine.pop("tensor_parallel_size", 1)),
        cache_config=CacheConfig(**engine),
        speculative_config=SimpleNamespace(num_speculative_tokens=length) if length else None,
        num_speculative_tokens=length,
    )
    # This is where a family's own default for the state's dtype comes in.
    if architecture.startswith(("Qwen3_5", "NemotronH")):
        MODELS_CONFIG_MAP[architecture].verify_and_update_config(config)
    model = ModelRegistry.models[SAME_LAYERS.get(architecture, architecture)].load_model_cls()
    return MambaSpec(
        shapes=model.get_mamba_state_shape_from_config(config),
        dtypes=model.get_mamba_state_dtype_from_config(config),
        block_size=16,
    ).page_size_bytes


if __name__ == "__main__":
    print(json.dumps([state_bytes(*case) for case in json.load(sys.stdin)]))
