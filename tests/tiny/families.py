"""Configs with the traits of real families, at the tiny target's size or at their own."""

from .models import LAYERS, config
from .tokenizer import EOS


def _nested(architecture, model_type, text):
    del text["architectures"]
    return {"architectures": [architecture], "model_type": model_type, "text_config": text}


def _without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


def qwen3_5(layers=LAYERS, **more):
    """Three recurrent layers to each one of attention, M-RoPE, and heads that divide no width."""
    rope = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25}
    settings = {
        "num_attention_heads": 6,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "rope_parameters": rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
        "pad_token_id": None,
    }
    text = config("", "qwen3_5_text", layers, **settings | more)
    return _nested("Qwen3_5ForConditionalGeneration", "qwen3_5", text)


def qwen3_5_moe():
    text = _without(
        qwen3_5(num_experts=4, moe_intermediate_size=32)["text_config"], "intermediate_size"
    )
    return _nested(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", text | {"architectures": []}
    )


def gemma4(layers=LAYERS, **more):
    """Five sliding layers to each full one, which has other heads and another RoPE."""
    full = {"rope_type": "proportional", "rope_theta": 10**6, "partial_rotary_factor": 0.25}
    settings = {
        "layer_types": ((["sliding_attention"] * 5 + ["full_attention"]) * layers)[:layers],
        "rope_parameters": {"full_attention": full, "sliding_attention": {"rope_theta": 10**4}},
        "hidden_activation": "gelu_pytorch_tanh",
        "global_head_dim": 128,
        "final_logit_softcapping": 30.0,
        "eos_token_id": [EOS, 1],
    }
    text = _without(config("", "gemma4_text", layers, **settings | more), "hidden_act")
    return _nested("Gemma4ForConditionalGeneration", "gemma4", text)


NARROWED = {
    "qwen3": _without(
        config("Qwen3ForCausalLM", "qwen3", LAYERS, rope_theta=10**6), "rope_parameters"
    ),
    "qwen3_5": qwen3_5(),
    "qwen3_5_moe": qwen3_5_moe(),
    "gemma4": gemma4(),
    "nemotron_h": _without(
        config("NemotronHForCausalLM", "nemotron_h", LAYERS, layer_norm_epsilon=1e-5),
        *("rms_norm_eps", "rope_parameters", "hidden_act"),
    ),
    "deepseek_v4": _without(
        config("DeepseekV4ForCausalLM", "deepseek_v4", LAYERS, head_dim=512, num_key_value_heads=1),
        *("intermediate_size", "max_position_embeddings", "eos_token_id"),
    ),
}
# The sizes of Qwen/Qwen3.6-27B and of google/gemma-4-31b-it, from their configs.
_LARGE = {"head_dim": 256, "max_position_embeddings": 262_144, "dtype": "bfloat16"}
QWEN_27B = qwen3_5(
    64,
    **_LARGE | {"hidden_size": 5120, "num_attention_heads": 24, "num_key_value_heads": 4},
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)
GEMMA_31B = gemma4(
    60,
    **_LARGE | {"hidden_size": 5376, "num_attention_heads": 32, "num_key_value_heads": 16},
    global_head_dim=512,
    num_global_key_value_heads=4,
    sliding_window=1024,
)
