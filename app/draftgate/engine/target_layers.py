"""Stores the target's embeddings, final norm and output layer, for the trainer.

Each is measured by running vLLM's own module. So tensor names, quantisation, tensor parallelism
and a family's kind of norm are all vLLM's affair.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.distributed import get_tensor_model_parallel_rank, tensor_model_parallel_all_gather

from draftgate.messages.training import EMBEDDINGS, LAYERS_FILE, NORM, OUTPUT

_ROWS, _TOKENS = 128, 4096


async def store_if_asked(engine: Any) -> None:
    """Only `train`'s engine has this worker."""
    config = engine.vllm_config
    if config.parallel_config.worker_extension_cls == f"{__name__}.Worker":
        folder = config.kv_transfer_config.kv_connector_extra_config["layers"]
        await engine.collective_rpc("store_target_layers", args=(folder,))


class Worker:
    """vLLM mixes this into its worker."""

    def store_target_layers(self: Any, folder: str) -> None:
        with torch.inference_mode():
            layers = measure(self.get_model(), self.vllm_config.model_config, self.device)
        rank = self.vllm_config.parallel_config.data_parallel_index
        if get_tensor_model_parallel_rank() == rank == 0:
            save_file(layers, draft := Path(folder, f".{LAYERS_FILE}"), {"format": "pt"})
            draft.replace(Path(folder, LAYERS_FILE))


def measure(model: Any, config: Any, device: Any) -> dict[str, Any]:
    """Every rank takes part, since each holds a part of the vocabulary."""
    width, vocabulary = config.get_hidden_size(), config.get_vocab_size()
    language = model.get_language_model() if hasattr(model, "get_language_model") else model
    inner = language.model
    # The same modules that vLLM shares with a head.
    embed = _plain(getattr(inner, "embed_tokens", None) or inner.embedding)
    head = _plain(getattr(language, "lm_head", None) or model.lm_head)

    def columns(units: Any) -> Any:
        logits = head.quant_method.apply(head, units.contiguous(), bias=None)
        if head.tp_size > 1:
            logits = tensor_model_parallel_all_gather(logits)
        return logits[:, :vocabulary].T.to("cpu", config.dtype)

    tokens = torch.arange(vocabulary, device=device).split(_TOKENS)
    units = torch.eye(width, dtype=config.dtype, device=device).split(_ROWS)
    ones = torch.ones(1, width, dtype=config.dtype, device=device)
    return {
        EMBEDDINGS: torch.cat([embed(part).to("cpu", config.dtype) for part in tokens]),
        OUTPUT: torch.cat([columns(part) for part in units], dim=1).contiguous(),
        # An RMS norm leaves a row of ones as it is, but for its gain.
        NORM: _final_norm(inner, width)(ones)[0].to("cpu", config.dtype),
    }


def _plain(module: Any) -> Any:
    return getattr(module, "base_layer", module)  # Without LoRA's wrapper.


def _final_norm(inner: Any, width: int) -> Any:
    """A wrong guess shows when the trainer checks its logits."""
    norms = [
        child
        for child in inner.children()
        if "Norm" in type(child).__name__
        and getattr(child, "weight", torch.ones(width)).numel() == width
    ]
    return getattr(inner, "norm", None) or (norms[-1] if norms else torch.nn.Identity())
