"""Each row of logits gets the output layer of its own request's adapter.

vLLM 0.32 picks that layer's adapters for the rows that it samples, and uses the pick for any rows.
Later versions refuse to score a prompt where adapters may change that layer.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from draftgate.engine.patches.replacing import replaced


def score_prompts(module: ModuleType) -> bool:
    from vllm.config.lora import LoRAConfig

    if hasattr(LoRAConfig, "validate_prompt_logprobs"):
        return False

    def with_own_adapters(score: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(score)
        def scoring(
            self: Any, logits_fn: Any, hidden_states: Any, *args: Any, **kwargs: Any
        ) -> Any:
            return score(self, _by_token(logits_fn, hidden_states), hidden_states, *args, **kwargs)

        return scoring

    kind = module.PromptLogprobsWorker
    for name in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
        setattr(kind, name, with_own_adapters(getattr(kind, name)))
    return True


def score_prompts_v1(module: ModuleType) -> None:
    score = module.GPUModelRunner._get_prompt_logprobs_dict

    @functools.wraps(score)
    def scoring(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.lora_config and self.num_prompt_logprobs):
            return score(self, hidden_states, *args, **kwargs)
        own = _by_token(self.model.compute_logits, hidden_states)
        with replaced(self.model, "compute_logits", own):
            return score(self, hidden_states, *args, **kwargs)

    module.GPUModelRunner._get_prompt_logprobs_dict = scoring


def verify_drafts(module: ModuleType) -> bool:
    """vLLM 0.32 picks one adapter for each request, though each draft has a row too."""
    import numpy as np

    prepare, pick = module.GPUModelRunner.prepare_inputs, module.LoraState.make_lora_inputs
    if "num_logits" in inspect.signature(pick).parameters:
        return False

    @functools.wraps(prepare)
    def prepare_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        batch = prepare(self, *args, **kwargs)
        self.lora_state.draftgate_row_starts = batch.cu_num_logits_np
        return batch

    def make_lora_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        by_request, *rest = pick(self, *args, **kwargs)
        return tuple(np.repeat(by_request, np.diff(self.draftgate_row_starts))), *rest

    module.GPUModelRunner.prepare_inputs = prepare_inputs
    module.LoraState.make_lora_inputs = make_lora_inputs
    return True


def _by_token(compute_logits: Any, hidden_states: Any) -> Callable[[Any], Any]:
    """The model's `compute_logits`, for slices of a step's hidden states."""

    def logits(rows: Any) -> Any:
        from vllm.lora.layers import LogitsProcessorWithLoRA

        first = (rows.storage_offset() - hidden_states.storage_offset()) // rows.stride(0)
        with ExitStack() as stack:
            for layer in compute_logits.__self__.modules():
                if isinstance(layer, LogitsProcessorWithLoRA):
                    kernels = layer.punica_wrapper
                    slots = kernels.token_lora_indices[first : first + len(rows)]
                    add = functools.partial(_add_adapters, slots)
                    stack.enter_context(replaced(kernels, "add_lora_logits", add))
            return compute_logits(rows)

    return logits


def _add_adapters(slots: Any, logits: Any, hidden: Any, a: Any, b: Any, scale: float) -> Any:
    # In plain torch: vLLM's CPU kernel would copy an adapter's whole matrix for every row.
    for slot in set(slots.tolist()) - {-1}:
        own = slots == slot
        change = (hidden[own].to(a.dtype) @ a[slot, 0].T * scale) @ b[slot, 0].T
        logits[own, : change.shape[1]] += change[:, : logits.shape[1]]
    return logits
