"""Runs in each worker: puts other weights into the head, at the addresses that it has.

Captured graphs hold those addresses. Weights that were loaded once are kept in the host's memory,
so that a trial's turns need no file.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

Tensors = dict[str, Any]
LARGEST = 1e4
"""No trained weight is near it, and beyond it the head's cache could fill with infinities."""
# No trainer changes them, and they can be larger than all the rest.
_FROZEN = ("embed_tokens", "mask_embedding")


class Snapshot(NamedTuple):
    tensors: Tensors
    packed: dict[Any, Any]
    """On a CPU, each layer's function, which holds its matrix in a kernel's own order."""


class Head:
    def __init__(self, model: Any, target: Any, device: Any) -> None:
        self._model, self._on_cpu = model, device.type == "cpu"
        self._theirs = set(target.modules())
        self._own = [module for module in model.modules() if module not in self._theirs]

    @property
    def is_quantised(self) -> bool:
        linear = (module for module in self._own if isinstance(module, LinearBase))
        return not all(isinstance(each.quant_method, UnquantizedLinearMethod) for each in linear)

    def takes(self, name: str) -> bool:
        """Whether a checkpoint's tensor is loaded. None that the target shares is."""
        is_shared = "lm_head" in name and self._model.lm_head in self._theirs
        return not (is_shared or any(part in name for part in _FROZEN))

    def snapshot(self) -> Snapshot:
        tensors = {name: each.to("cpu", copy=True) for name, each in self._tensors().items()}
        return Snapshot(
            tensors, {each: getattr(each, "cpu_linear", None) for each in self._packed()}
        )

    def restore(self, snapshot: Snapshot) -> None:
        for layer, function in snapshot.packed.items():
            layer.cpu_linear = function
        for name, tensor in self._tensors().items():
            saved = snapshot.tensors[name]
            # A failed load on a CPU leaves a matrix that its packed layer does not read.
            tensor.data = tensor.copy_(saved) if tensor.shape == saved.shape else saved

    def load(self, tensors: Tensors) -> None:
        """By vLLM's own loader, which shards and fuses them. After an error, `restore`."""
        for layer in self._packed():
            _unpack(layer)
        floats = {
            name: each for name, each in self._parameters().items() if each.is_floating_point()
        }
        for tensor in floats.values():
            tensor.fill_(torch.nan)  # To show what the checkpoint lacks.
        with self._same_attributes():
            self._model._read_mask_embedding = lambda: None  # It would ask the hub.
            self._model.load_weights(tensors.items())
            if gap := next((name for name, each in floats.items() if each.isnan().any()), None):
                raise ValueError(f"it lacks a tensor for {gap}")
            for layer in self._packed():
                layer.quant_method.process_weights_after_loading(layer)
            if derive := getattr(self._model, "process_weights_after_loading", None):
                derive()

    def _parameters(self) -> Tensors:
        return {
            f"{prefix}.{name}": tensor
            for prefix, module in self._model.named_modules()
            for name, tensor in module.named_parameters(recurse=False)
            if module not in self._theirs
            and not any(part in f"{prefix}.{name}" for part in _FROZEN)
        }

    def _tensors(self) -> Tensors:
        """With what is derived from the parameters, such as DFlash's fused keys and values."""
        model = self._model
        known = {each.data_ptr() for each in (*model.parameters(), *model.buffers())}
        derived = {
            name: value
            for name, value in vars(model.model).items()
            if isinstance(value, torch.Tensor) and value.data_ptr() not in known
        }
        return self._parameters() | derived

    def _packed(self) -> list[Any]:
        layers = (each for each in self._own if isinstance(each, LinearBase | ParallelLMHead))
        return list(layers) if self._on_cpu else []

    @contextlib.contextmanager
    def _same_attributes(self) -> Iterator[None]:
        """vLLM makes some derived tensors anew. Their values go into those that graphs hold."""
        before = [(vars(module), dict(vars(module))) for module in (self._model, self._model.model)]
        try:
            yield
            for now, old in before:
                for name, tensor in old.items():
                    if (
                        isinstance(tensor, torch.Tensor)
                        and tensor.data_ptr() != now[name].data_ptr()
                    ):
                        tensor.copy_(now[name])
        finally:
            for now, old in before:
                now.clear()
                now.update(old)


def _unpack(layer: Any) -> None:
    """vLLM's CPU build drops a matrix once it has packed it."""
    if layer.weight.numel():
        return
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    sizes = (inputs, layer.output_partition_sizes, layer.input_size, layer.output_size)
    loader = getattr(layer, "weight_loader_v2", layer.weight_loader)
    layer.quant_method.create_weights(layer, *sizes, layer.weight.dtype, weight_loader=loader)
    layer.update_param_tp_status()
