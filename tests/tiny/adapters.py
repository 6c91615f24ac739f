"""LoRA adapters for the tiny target."""

import json

import numpy as np
from safetensors.numpy import save_file

from .oracle import place
from .tokenizer import VOCABULARY
from .weights import CONSTANT, HIDDEN, LEVEL, MARGIN


def stuttering_adapter(folder, after="a"):
    """Its first layer's attention always writes one letter's place, so it answers only the next."""
    tensors = {}
    modules = (("v_proj", CONSTANT, 0, 1), ("o_proj", 0, place(ord(after)), 20))
    for module, reads, writes, size in modules:
        a, b = np.zeros((8, HIDDEN), np.float32), np.zeros((HIDDEN, 8), np.float32)
        a[0, reads], b[writes, 0] = 1, size
        name = f"base_model.model.model.layers.0.self_attn.{module}"
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    return _saved(folder, tensors, ["v_proj", "o_proj"])


def insisting_adapter(folder, letter):
    """Its output layer puts one letter a margin above the next one, and it changes nothing else."""
    a, b = np.zeros((8, HIDDEN), np.float32), np.zeros((VOCABULARY, 8), np.float32)
    a[0, CONSTANT], b[ord(letter), 0] = 1 / LEVEL, 2 * MARGIN
    name = "base_model.model.lm_head"
    return _saved(folder, {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}, ["lm_head"])


def _saved(folder, tensors, modules):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": modules, "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
