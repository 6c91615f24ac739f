"""Fixes for the sampler of vLLM's Model Runner V1."""

import functools
from typing import Any

# Not TORCH_COMPILE_DISABLE, under which a helper with `fullgraph=True` raises.
UNCOMPILED = "TORCHDYNAMO_DISABLE"
_ROWS = 16


def expand_in_torch(sampler: Any) -> bool:
    """The CPU's stand-in for the Triton kernel writes to a copy, and leaves memory unset."""
    from vllm.platforms import current_platform
    from vllm.triton_utils import HAS_TRITON

    if HAS_TRITON or not current_platform.is_cpu():
        return False
    replaced = sampler.expand_batch_to_tokens
    sampler.expand_batch_to_tokens = functools.wraps(replaced)(_expand_batch_to_tokens)
    return True


def pass_empty_steps(sampler: Any) -> None:
    constrain = sampler.apply_sampling_constraints

    def constrain_unless_empty(logits: Any, *args: Any, **kwargs: Any) -> Any:
        return constrain(logits, *args, **kwargs) if len(logits) else logits

    sampler.apply_sampling_constraints = constrain_unless_empty


def rank_in_blocks(logprobs: Any) -> None:
    import torch

    count = logprobs.batched_count_greater_than

    def count_in_blocks(x: Any, values: Any) -> Any:
        return torch.cat(list(map(count, x.split(_ROWS), values.split(_ROWS))))

    logprobs.batched_count_greater_than = count_in_blocks


def _expand_batch_to_tokens(
    x: Any, cu_num_tokens: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Any:
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    replaced = x.masked_fill(x == replace_from, replace_to)
    return replaced.repeat_interleave(counts, output_size=num_tokens)
