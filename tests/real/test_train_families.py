"""`train`'s first stage on real vLLM, for targets whose layers are not plain to read."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftgate.messages.training import EMBEDDINGS, NORM, OUTPUT
from tests.real.training import MODEL, Training, assert_states_are_their_tokens
from tests.tiny import models, weights
from tests.tiny.store import write

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MLP = [f"{name}_proj.weight" for name in ("gate", "up", "down")]
HOUSE = """from transformers import Qwen3Config

class HouseConfig(Qwen3Config):
    model_type = "house"
"""


def first_stage(folder, vllm, **options):
    """The layers that the engine gave, and the scale that the trainer found for its logits."""
    model = MODEL | {"model": str(folder / "target"), "engine": MODEL["engine"] | options}
    model["env"] = MODEL["env"] | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    training = Training(folder, model, "--max-tokens", 3, vllm=vllm)
    work = training.out / "work"
    training.interrupt(lambda: len(list(work.glob("samples/*.safetensors"))) > 20)
    assert_states_are_their_tokens(list(map(load_file, work.glob("samples/*.safetensors"))), 20)
    layers = {k: v.float() for k, v in load_file(work / "layers/model.safetensors").items()}
    assert np.array_equal(layers[EMBEDDINGS], weights.embedding())
    return layers, float(Path(work, "layers/scale.json").read_text())


@pytest.mark.latest_only
def test_a_norm_that_multiplies_by_one_plus_its_weight(tmp_path, vllm):
    """Qwen3-Next's, with attention in every layer: few CPUs can run its recurrent ones."""
    layer = weights.qwen3_layer()
    layer["self_attn.q_proj.weight"] = np.zeros((2 * weights.HIDDEN, weights.HIDDEN))  # And a gate.
    tensors = models.decoder(layer, models.LAYERS, weights.head()) | {NORM: np.zeros(128)}
    # vLLM wants one layer of experts at least.
    idle = {name: tensors.pop(f"model.layers.7.mlp.{name}") for name in MLP}
    experts = weights.under("experts.0", idle) | weights.under("experts.1", idle)
    gates = {"gate.weight": np.zeros((2, 128)), "shared_expert_gate.weight": np.zeros((1, 128))}
    tensors |= weights.under(
        "model.layers.7.mlp", experts | gates | weights.under("shared_expert", idle)
    )
    settings = {"layer_types": ["full_attention"] * 8, "decoder_sparse_step": 8, "num_experts": 2}
    settings |= {
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    }
    write(
        tmp_path / "target",
        models.config("Qwen3NextForCausalLM", "qwen3_next", 8, **settings),
        tensors,
    )
    layers, scale = first_stage(tmp_path, vllm, dtype="bfloat16")
    assert np.allclose(layers[NORM], 1, atol=0.01) and scale == pytest.approx(1, abs=0.02)


def test_custom_code_a_quantised_output_layer_an_fp8_cache_and_a_pipeline(tmp_path, vllm):
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["re:.*lm_head"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    quantisation = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group},
        "kv_cache_scheme": int8 | {"type": "float", "strategy": "tensor", "dynamic": False},
    }
    config, tensors = models.qwen3(head := weights.head())
    config |= {"model_type": "house", "auto_map": {"AutoConfig": "house.HouseConfig"}}
    write(target := tmp_path / "target", config | {"quantization_config": quantisation}, tensors)
    (target / "house.py").write_text(HOUSE)
    scales = torch.tensor(np.abs(head).max(1, keepdims=True) / 127).float().clamp(min=1e-6)
    packed = {OUTPUT: (torch.tensor(head) / scales).round().char(), f"{OUTPUT}_scale": scales}
    save_file(load_file(file := target / "model.safetensors") | packed, target / "new")
    (target / "new").replace(file)
    layers, scale = first_stage(tmp_path, vllm, trust_remote_code=True, pipeline_parallel_size=2)
    assert np.allclose(layers[OUTPUT], head, atol=0.05) and scale == pytest.approx(1, abs=0.02)
