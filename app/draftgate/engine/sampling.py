"""Cures for two faults in the rejection sampler of vLLM's Model Runner V1."""

from typing import Any

MODULE = "vllm.v1.sample.rejection_sampler"


def cure(sampler: Any) -> None:
    from vllm.platforms import current_platform
    from vllm.triton_utils import HAS_TRITON

    if current_platform.is_cpu() and not HAS_TRITON:
        # The CPU stand-in for the Triton kernel writes to a copy, so temperature, top-k and top-p
        # come back as uninitialised memory (vLLM issue 55005).
        sampler.expand_batch_to_tokens = _expand_batch_to_tokens

    if constrain := getattr(sampler, "apply_sampling_constraints", None):

        def constrain_unless_empty(logits: Any, *args: Any, **kwargs: Any) -> Any:
            # With top-k, a step without draft tokens would kill the engine.
            return constrain(logits, *args, **kwargs) if len(logits) else logits

        sampler.apply_sampling_constraints = constrain_unless_empty


def _expand_batch_to_tokens(
    x: Any, cu_num_tokens: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Any:
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    replaced = x.masked_fill(x == replace_from, replace_to)
    return replaced.repeat_interleave(counts, output_size=num_tokens)
