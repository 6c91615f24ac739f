"""A LoRA adapter for the tiny target."""

import json

import numpy as np
from safetensors.numpy import save_file

from .oracle import place
from .weights import CONSTANT, HIDDEN


def stuttering_adapter(folder, after="a"):
    """Its first layer's attention always writes one letter's place, so it answers only the next."""
    tensors = {}
    modules = (("v_proj", CONSTANT, 0, 1), ("o_proj", 0, place(ord(after)), 20))
    for module, reads, writes, size in modules:
        a, b = np.zeros((8, HIDDEN), np.float32), np.zeros((HIDDEN, 8), np.float32)
        a[0, reads], b[writes, 0] = 1, size
        name = f"base_model.model.model.layers.0.self_attn.{module}"
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "o_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
