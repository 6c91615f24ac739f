"""Each tiny checkpoint as (config, tensors), in the layout that its real relatives have."""

import numpy as np

from . import weights as w
from .oracle import CYCLE, DFLASH_REACH, guess, letter, place
from .tokenizer import EOS, MASK, PAD, VOCABULARY

LAYERS = 8  # with 6, EAGLE-3's default taps collide
TAPS = [1, 3, 5]


def config(architecture, model_type, layers, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": w.HIDDEN,
        "intermediate_size": w.INTERMEDIATE,
        "num_hidden_layers": layers,
        "num_attention_heads": w.HEADS,
        "num_key_value_heads": w.HEADS,
        "head_dim": w.HEAD_SIZE,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": w.ROPE_THETA},
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": EOS,
        "pad_token_id": PAD,
        "dtype": "float32",
    } | more


def decoder(layer, layers, head):
    tensors = {"model.embed_tokens.weight": w.embedding(), "lm_head.weight": head}
    for index in range(layers):
        tensors |= w.under(f"model.layers.{index}", layer)
    return tensors | w.norms("model.norm")


def qwen3(head, layers=LAYERS):
    return config("Qwen3ForCausalLM", "qwen3", layers), decoder(w.qwen3_layer(), layers, head)


def mtp_target():
    """MiMo, whose MTP layer reads the last token and shares the target's head."""
    projection = np.hstack([np.zeros((w.HIDDEN, w.HIDDEN)), w.shift(0, "mtp")])
    mtp = (
        w.qwen2_layer()
        | w.norms("token_layernorm", "hidden_layernorm", "final_layernorm")
        | {"input_proj.weight": projection}
    )
    return (
        config("MiMoForCausalLM", "qwen2", 2, num_nextn_predict_layers=1),
        decoder(w.qwen2_layer(), 2, w.head()) | w.under("model.mtp_layers.0", mtp),
    )


def mean_of_taps(hidden=w.HIDDEN):
    return np.hstack([np.eye(hidden)] * len(TAPS)) / len(TAPS)


def eagle3(drafter="eagle3", hidden=w.HIDDEN, reach=0):
    """Moves the target's tapped state one letter on at each step. It has its own head."""
    layer = w.idle_layer(hidden, reads=2 * hidden) | w.norms("hidden_norm", size=hidden)
    tensors = {
        **w.under("midlayer", w.look_back(layer, reach, w.shift(1), value_offset=hidden)),
        **w.norms("norm", size=hidden),
        "fc.weight": mean_of_taps(hidden),
        "lm_head.weight": w.head(drafter, hidden),
    }
    settings = {"hidden_size": hidden, "draft_vocab_size": VOCABULARY, "norm_before_residual": True}
    if not reach:  # As speculators makes them.
        settings |= {"layer_types": ["sliding_attention"], "sliding_window": 32}
    return config("LlamaForCausalLMEagle3", "llama", 1, **settings), tensors


def block_drafter(layer):
    return {
        **w.under("layers.0", layer),
        **w.norms("hidden_norm", "norm"),
        "fc.weight": mean_of_taps(),
    }


def dflash():
    """Each masked place copies a tapped state from the context, so its KV cache must be right."""
    layer = w.look_back(w.qwen3_layer(), DFLASH_REACH, w.shift(DFLASH_REACH - 1, "dflash"))
    settings = {
        "block_size": DFLASH_REACH + 1,
        "num_target_layers": LAYERS,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": TAPS},
    }
    return config("DFlashDraftModel", "qwen3", 1, **settings), block_drafter(layer)


def dspark():
    """The Markov head holds the table, and outweighs the idle backbone."""
    rank = 32
    previous, following = np.zeros((2, VOCABULARY, rank))
    for token in range(VOCABULARY):
        previous[token, place(token)] = 1
    for index in range(CYCLE):
        following[ord(letter(guess("dspark", index + 1))), index] = 2 * w.MARGIN
    markov = {"markov_w1.weight": previous, "markov_w2.weight": following}
    settings = {
        "block_size": 4,
        "num_target_layers": LAYERS,
        "mask_token_id": MASK,
        "target_layer_ids": TAPS,
        "markov_rank": rank,
    }
    return (
        config("Qwen3DSparkModel", "qwen3", 1, **settings),
        block_drafter(w.qwen3_layer()) | w.under("markov_head", markov),
    )


def gemma4_config(**more):
    rope = {"rope_type": "default", "rope_theta": w.ROPE_THETA}
    settings = {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 512,
        "global_head_dim": w.HEAD_SIZE,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "rope_parameters": {"sliding_attention": rope, "full_attention": rope},
    }
    return config("Gemma4ForCausalLM", "gemma4_text", 2, **settings | more)


def gemma4_target():
    return gemma4_config(), decoder(w.gemma4_layer(), 2, w.head())


def gemma4_assistant():
    """Reads the last token, with its own head. Its layers have no keys or values of their own."""
    layer = {
        name: tensor
        for name, tensor in w.gemma4_layer().items()
        if not name.startswith(("self_attn.k_", "self_attn.v_"))
    }
    tensors = decoder(layer, 2, w.head("gemma4_mtp"))
    tensors["model.embed_tokens.weight"] = tensors.pop("lm_head.weight")  # tied
    tensors["pre_projection.weight"] = np.eye(w.HIDDEN, 2 * w.HIDDEN)
    tensors["post_projection.weight"] = np.eye(w.HIDDEN)
    settings = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": w.HIDDEN,
        "use_ordered_embeddings": False,
        "tie_word_embeddings": True,
        "dtype": "float32",
        "text_config": gemma4_config(num_kv_shared_layers=2, tie_word_embeddings=True),
    }
    return settings, tensors


BUILDERS = {
    "target": lambda: qwen3(w.head()),
    "soft_target": lambda: qwen3(w.soft_head(), layers=2),
    "mtp_target": mtp_target,
    "gemma4_target": gemma4_target,
    "gemma4_assistant": gemma4_assistant,
    "draft_model": lambda: qwen3(w.head("draft_model"), layers=1),
    "eagle3": eagle3,
    "dflash": dflash,
    "dspark": dspark,
    "far_eagle3": lambda: eagle3(reach=10 * CYCLE),
    "useless": lambda: eagle3("useless"),
    # vLLM's CPU build reshapes a step to fit. At twice the width, a step of even size would pass.
    "wrong_width": lambda: eagle3(hidden=2 * w.HIDDEN + 2),
}
