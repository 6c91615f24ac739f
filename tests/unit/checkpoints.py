"""Configs with the traits of published checkpoints, and weights files that hold only a header."""

import json

from draftgate.config.schema import Model
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.plan import plan_drafter

WIDTH, DEPTH, VOCABULARY = 64, 12, 1000
SIZES = {"hidden_size": WIDTH, "vocab_size": VOCABULARY, "max_position_embeddings": 8192}
TEXT = SIZES | {"num_hidden_layers": DEPTH}
HEAD = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "eos_token_id": 7}

TARGET = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", **TEXT}
MIMO = TARGET | {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2"}
GEMMA = {"model_type": "gemma4", "text_config": TEXT, "vision_config": {"hidden_size": 16}}
WITH_MTP = {"model_type": "qwen3_5", "text_config": TEXT | {"mtp_num_hidden_layers": 1}}

# The recurrent layers of each family of hybrid targets. Eight of the twelve layers are such.
DELTA_NET = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 64,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
}
NEMOTRON = {
    "hybrid_override_pattern": "MM*MM-MM*MME",
    "mamba_num_heads": 16,
    "mamba_head_dim": 8,
    "n_groups": 1,
    "ssm_state_size": 32,
    "conv_kernel": 4,
}
GRANITE = {
    "layer_types": ["mamba", "mamba", "attention"] * 4,
    "mamba_expand": 2,
    "mamba_n_heads": 16,
    "mamba_d_head": 8,
    "mamba_n_groups": 4,
    "mamba_d_state": 32,
    "mamba_d_conv": 3,
}
KIMI = {
    "linear_attn_config": {
        "kda_layers": [1, 2, 4, 5, 7, 8, 10, 11],
        "num_heads": 8,
        "head_dim": 16,
        "short_conv_kernel_size": 4,
    }
}

EAGLE3 = HEAD | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "draft_vocab_size": 100,
    "eagle_aux_hidden_state_layer_ids": [2, 5, 9],
}
DFLASH = HEAD | {
    "architectures": ["DFlashDraftModel"],
    "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
    "block_size": 16,
    "num_target_layers": DEPTH,
    "dflash_config": {"mask_token_id": 900, "target_layer_ids": [1, 5, 9]},
}
DSPARK = HEAD | {
    "architectures": ["Qwen3DSparkModel"],
    "block_size": 7,
    "markov_rank": 8,
    "mask_token_id": 900,
    "target_layer_ids": [1, 5, 9],
}
ASSISTANT = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": WIDTH,
    "text_config": HEAD | {"hidden_size": 16},
}
# What each kind of head takes the target's states in with.
FC = {"fc.weight": [WIDTH, 3 * WIDTH], "pre_projection.weight": [16, 2 * WIDTH]}
BODY = {"model.embed_tokens.weight": [VOCABULARY, WIDTH], "model.layers.11.mlp.weight": [1, 1]}


def speculators(algorithm, tokens=3, verifier="org/Target-FP8-dynamic", **more):
    taps = f"{'eagle_' * (algorithm == 'eagle3')}aux_hidden_state_layer_ids"
    return {
        "speculators_config": {
            "algorithm": algorithm,
            "proposal_methods": [{"speculative_tokens": tokens}],
            "verifier": {"name_or_path": verifier},
        },
        "transformer_layer_config": HEAD,
        "target_hidden_size": None,
        "draft_vocab_size": 100,
        "mask_token_id": 900,
        taps: [2, 6, 10],
    } | more


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def header(tensors, dtype="BF16"):
    entries = {name: {"dtype": dtype, "shape": shape} for name, shape in tensors.items()}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    return len(text).to_bytes(8, "little") + text


def write(folder, config, tensors=None, dtype="BF16"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        (folder / "model.safetensors").write_bytes(header(tensors, dtype))
    return str(folder)


def plan(target, drafter, **settings):
    model = Model.model_validate({"model": target, "drafters": {"d": drafter}, **settings})
    return plan_drafter("m", model, "d", CheckpointCache())


def plan_pair(folder, draft, tensors=FC, target=TARGET, engine=None, **drafter):
    drafter["model"] = write(folder / "draft", draft, tensors)
    return plan(write(folder / "target", target, BODY), drafter, engine=engine)


def said(result, level):
    return [finding.message for finding in result.findings if finding.level == level]


def only(result, level):
    """The message of the only finding, which must be of this level."""
    assert [finding.level for finding in result.findings] == [level], result.findings
    return result.findings[0].message


def as_if_installed(monkeypatch, version):
    monkeypatch.setattr("draftgate.config.vllm.facts.vllm_version", lambda _: version or "")
