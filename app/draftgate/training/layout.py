"""The config of a plain Llama that stands for the target, and so shapes a new head.

The trainer sees only this. It then needs neither the family's code nor its names, and a head
inherits nothing that vLLM cannot run in one, such as M-RoPE.
"""

import math
from typing import Any

from draftgate.drafters.checkpoints.checkpoint import Checkpoint
from draftgate.drafters.context import context_of, token_count
from draftgate.drafters.devices import option_count

_HEAD_SIZES = (64, 128, 256)  # Those that every attention backend takes.
_USUAL_RANKS = 8
_UNKNOWN_CONTEXT = 2**18
_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "norm_eps", "layer_norm_eps")


def layout_of(target: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
    width, vocabulary = (target.count(key) or 0 for key in ("hidden_size", "vocab_size"))
    contexts = (context_of(target) or _UNKNOWN_CONTEXT, token_count(options.get("max_model_len")))
    epsilons = (target.text.get(key) for key in _EPSILONS)
    return {
        "model_type": "llama",
        "architectures": [target.architecture],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": target.count("num_hidden_layers"),
        "intermediate_size": target.count("intermediate_size") or 3 * width,
        **_attention(target, width, option_count(options, "tensor_parallel_size", 1)),
        "max_position_embeddings": max(filter(None, contexts)),
        "rms_norm_eps": next((each for each in epsilons if isinstance(each, float)), 1e-6),
        # A head's window is short, so it needs none of the target's scaling for long contexts.
        "rope_parameters": {"rope_type": "default", "rope_theta": _theta(target)},
        "bos_token_id": None,
        "eos_token_id": _end_token(target, vocabulary),
    }


def _attention(target: Checkpoint, width: int, ranks: int) -> dict[str, int]:
    """The target's where it can be, since vLLM then gives both layers pages of one size."""
    own = target.count("num_attention_heads") or max(1, width // 128)
    # transformers wants a count that divides the width, and vLLM one that the GPUs can share.
    shared = math.gcd(own, width, math.lcm(_USUAL_RANKS, ranks))
    heads = next(n for n in range(own, 0, -1) if width % n == 0 and n % shared == 0)
    size, groups = target.count("head_dim") or width // own, target.count("num_key_value_heads")
    if size not in _HEAD_SIZES or target.count("kv_lora_rank"):
        size, groups = 128, _USUAL_RANKS
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": math.gcd(heads, groups or heads),
        "head_dim": size,
    }


def _theta(target: Checkpoint) -> float:
    rope = target.text.section("rope_parameters")
    sections = (rope, rope.section("sliding_attention"), target.text)
    found = (section.get("rope_theta") for section in sections)
    return next((float(each) for each in found if isinstance(each, int | float) and each), 10_000.0)


def _end_token(target: Checkpoint, vocabulary: int) -> int:
    """It is DFlash's mask, since its embedding is trained and no draft follows it."""
    found = (target.count("eos_token_id"), *target.text.integers("eos_token_id"))
    return next((each for each in found if each is not None and each < vocabulary), vocabulary - 1)
