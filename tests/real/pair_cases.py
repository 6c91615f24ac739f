"""A spread of targets, heads and options, with weights files that hold only a header."""

import itertools
import json

from tests.unit.checkpoints import (
    BODY,
    DFLASH,
    DSPARK,
    EAGLE3,
    FC,
    MIMO,
    TARGET,
    speculators,
    write,
)

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 64}
MTP = {"model.mtp_layers.0.input_proj.weight": [1, 1]}
QWEN_LAYERS = {"model_type": "qwen3"}


def packed(algorithm, layers="llama", **more):
    config = speculators(algorithm, verifier="qwen", speculators_model_type=algorithm, **more)
    inner = config["transformer_layer_config"] | HEADS | {"model_type": layers}
    return config | {"transformer_layer_config": inner}


CHECKPOINTS = {
    "qwen": (TARGET, BODY),
    "gemma": (TARGET | {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text"}, BODY),
    "unheard": (TARGET | {"architectures": ["UnheardOfForCausalLM"]}, BODY),
    "mimo": (MIMO | {"num_nextn_predict_layers": 2}, BODY | MTP),
    "qwen-with-layers": (TARGET | {"num_nextn_predict_layers": 1}, BODY | MTP),
    "small": (TARGET | {"num_hidden_layers": 9}, BODY),
    "other-words": (TARGET | {"vocab_size": 999}, BODY),
    "step": (EAGLE3, FC),
    "step-as-llama": (EAGLE3 | {"architectures": ["LlamaForCausalLM"]}, FC),
    "step-as-gemma": (EAGLE3 | {"architectures": ["Eagle3Gemma2ForCausalLM"]}, FC),
    "step-narrow": (EAGLE3 | {"hidden_size": 32}, FC),
    "step-packed": (packed("eagle3"), FC),
    "step-packed-mistral": (packed("eagle3", "mistral"), FC),
    "step-parallel": (packed("peagle"), FC),
    "block": (DFLASH | QWEN_LAYERS, FC),
    "block-new": (DFLASH | QWEN_LAYERS | {"architectures": ["DSpineDraftModel"]}, FC),
    "block-unheard": (DFLASH | QWEN_LAYERS | {"architectures": ["MosaicDraftModel"]}, FC),
    "block-packed": (packed("dflash", "qwen3", block_size=8), FC),
    "spark": (DSPARK | QWEN_LAYERS, FC),
    "spark-unheard": (DSPARK | QWEN_LAYERS | {"architectures": ["MosaicDSparkModel"]}, FC),
    "heads": (EAGLE3 | {"architectures": ["MedusaModel"], "model_type": "medusa"}, FC),
}
SOUND = {
    "eagle3": ("qwen", "step"),
    "dflash": ("qwen", "block"),
    "dspark": ("qwen", "spark"),
    "draft_model": ("qwen", "small"),
    "mtp": ("mimo", None),
    "ngram": ("qwen", None),
}
OTHERS = [
    *(("eagle3", "qwen", name) for name in CHECKPOINTS if name.startswith("step-")),
    *(("dflash", "qwen", name) for name in CHECKPOINTS if name.startswith("block-")),
    *((method, "gemma", head) for method, (_, head) in SOUND.items()),
    *((method, "qwen", None) for method in ("suffix", "ngram_gpu", "dfly", "eagle3", "eagel3")),
    ("dspark", "qwen", "spark-unheard"),
    ("dspark", "qwen", "block"),
    ("medusa", "qwen", "heads"),
    ("draft_model", "qwen", "other-words"),
    ("draft_model", "qwen", "unheard"),
    ("ngram", "unheard", None),
    ("mtp", "qwen-with-layers", None),
    ("mimo_mtp", "mimo", None),
]
KEYS = [
    *({"num_speculative_tokens": length} for length in (None, 3)),
    *({"parallel_drafting": truth} for truth in (True, False)),
    {"use_heterogeneous_vocab": True},
    {"index_share_for_mtp_iteration": False},
    {"dspark_draft_topk": 4},
    {"rejection_sample_method": "fly"},
    {"rejection_sample_method": "synthetic"},
    {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2},
    {"draft_sample_method": "sampled"},
    {"draft_tensor_parallel_size": 2},
    {"tensor_parallel_size": 1},
    {"max_model_len": 9000},
    {"prompt_lookup_max": 0},
    {"prompt_lookup_maks": 3},
    {"enforce_eager": "perhaps"},
]
LINES = [
    "--fully-sharded-loras qwen",
    "--disable-sliding-window --language-model-only qwen -tp 1",
    "qwen --served-model x --max-model-l 64",
    "qwen --max-modle-len 64",
    "qwen --max-num 4",
    "qwen --dtype float8",
    "qwen --seed one",
    "qwen --seed",
    "qwen --enforce-eager=perhaps",
    "qwen --no-enable-prefix-caching --device-memory-utilization 0.5",
    "qwen --disable-cascade-attn",
    "qwen --enable-extensible-kv-cache --no-enable-extensible-kv-cache",
    "qwen -tp 3",
]


def line(method, target, head, **keys):
    config = {"method": method, "model": head, "num_speculative_tokens": 2, **keys}
    return [target, "-sc", json.dumps({k: v for k, v in config.items() if v is not None})]


CASES = {
    **{text: [*text.split(), *line("ngram", "", None)[1:]] for text in LINES},
    **{" ".join(map(str, pair)): line(*pair) for pair in OTHERS},
    **{
        f"{method} {keys}": line(method, *SOUND[method], **keys)
        for method, keys in itertools.product(SOUND, [{}, *KEYS])
    },
}
# vLLM's config takes these, and its engine then fails as it loads or at its first step.
FAIL_LATER = {
    "eagle3 qwen step-narrow",
    "dspark qwen block",
    "mtp gemma None",
    *(f"{method} gemma {SOUND[method][1]}" for method in ("eagle3", "dflash", "dspark")),
}


def write_checkpoints(folder):
    for name, (config, tensors) in CHECKPOINTS.items():
        write(folder / name, config | HEADS, tensors)
