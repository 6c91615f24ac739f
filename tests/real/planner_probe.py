"""Prints the context that vLLM's planner gives the engine for hidden states, or its refusal.

Each case is a config's text section, the GPUs' number, their free GiB, and a `max_model_len`.
The layers are described as vLLM's own describe themselves on a GPU.
"""

import json
import sys

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, HiddenStateCacheSpec, MambaSpec

from tests.tiny import checkpoint

TAPS = 4


def attention(kind, block, heads, size):
    return kind(block_size=block, num_kv_heads=heads, head_size=size, dtype=torch.bfloat16)


def layers_of(text, ranks, config):
    block, heads, size = 16, text["num_key_value_heads"] // ranks, text["head_dim"]
    kinds, full = {}, managers.FullAttentionManager.layer_config
    if values := text.get("linear_num_value_heads"):
        width = text["linear_key_head_dim"]
        channels = (2 * text["linear_num_key_heads"] + values) * width // ranks
        shapes = ((text["linear_conv_kernel_dim"], channels), (values // ranks, width, width))
        state = {"shapes": shapes, "dtypes": (torch.bfloat16, torch.float32)}
        # An attention block grows until its page holds a recurrent state.
        token = 4 * heads * size
        block = -(-MambaSpec(block_size=1, **state).page_size_bytes // (16 * token)) * 16
        spec = MambaSpec(block_size=block, page_size_padded=block * token, **state)
        kinds["linear_attention"] = managers.MambaManager.layer_config(
            spec, enable_prefix_caching=True, num_speculative_blocks=1
        )
    else:
        kinds["sliding_attention"] = managers.SlidingWindowManager.layer_config(
            attention(AttentionSpec, block, heads, size), sliding_window=text["sliding_window"]
        )
        heads, size = text["num_global_key_value_heads"] // ranks, text["global_head_dim"]
    config.cache_config.block_size = block
    kinds["full_attention"] = full(attention(AttentionSpec, block, heads, size))
    layers = {f"layers.{n}": kinds[kind] for n, kind in enumerate(text["layer_types"])}
    states = attention(HiddenStateCacheSpec, block, TAPS, text["hidden_size"])
    return layers | {f"cache_only_layers.{len(layers)}": full(states)}


def planned(text, ranks, gibibytes, context):
    config = EngineArgs(str(checkpoint("target")), enforce_eager=True).create_engine_config()
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    config.scheduler_config.max_num_batched_tokens = 8192
    config.cache_config.kv_cache_layout = "LBHNC"
    model = config.model_config
    model.original_max_model_len = context
    model.max_model_len = context if context > 0 else text["max_position_embeddings"]
    layers = [layers_of(text, ranks, config)]
    groups = planning.get_global_kv_cache_groups(config, layers)
    try:
        planning.plan_kv_cache(config, layers, [int(gibibytes * 2**30)], groups)
    except ValueError as error:
        return str(error)
    return model.max_model_len


if __name__ == "__main__":
    print(json.dumps([planned(*case) for case in json.load(sys.stdin)]))
