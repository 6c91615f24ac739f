"""Loads other weights into a head as on a GPU, where no matrix is packed, and says what moved."""

import json
import sys
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.models import qwen3_dflash

from draftgate.engine.updates.weights import Head
from tests.real.head_probe import load


def plain(method, layer):
    layer.cpu_linear = torch.nn.functional.linear


def tensors_in(model):
    derived = {k: v for k, v in vars(model.model).items() if isinstance(v, torch.Tensor)}
    return dict(model.named_parameters()) | derived


def outcome(target, method, path, is_first):
    config, model = load(target, method, path, is_first)
    # As if the target shared these.
    shared = torch.nn.ModuleList(
        [model.model.embed_tokens, *[model.lm_head] * (method == "dflash")]
    )
    for parameter in shared.parameters():
        parameter.data.fill_(1)
    head = Head(model, shared, SimpleNamespace(type="cuda"))
    new = {name: tensor + 2 for name, tensor in load_file(f"{path}/model.safetensors").items()}
    new |= {"embed_tokens.weight": torch.zeros(260, 128), "lm_head.weight": torch.zeros(260, 128)}
    places = {name: tensor.data_ptr() for name, tensor in tensors_in(model).items()}
    values = {name: tensor.clone() for name, tensor in tensors_in(model).items()}

    def changed():
        return sorted(k for k, v in tensors_in(model).items() if not torch.equal(v, values[k]))

    with torch.inference_mode(), set_current_vllm_config(config):
        before = head.snapshot()
        head.load({name: tensor for name, tensor in new.items() if head.takes(name)})
        moved = [k for k, v in tensors_in(model).items() if v.data_ptr() != places[k]]
        loaded = changed()
        head.restore(before)
    moved += [k for k, v in tensors_in(model).items() if v.data_ptr() != places[k]]
    return {"moved": moved, "loaded": loaded, "not restored": changed()}


if __name__ == "__main__":
    linear.UnquantizedLinearMethod.process_weights_after_loading = plain
    qwen3_dflash._reads_raw_weights = lambda _: True  # From 0.35, only off a CPU.
    cases = json.load(sys.stdin)
    print(json.dumps([outcome(*case, number == 0) for number, case in enumerate(cases)]))
