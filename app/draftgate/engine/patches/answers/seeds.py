"""Gives a seed one text, whatever was drafted. This file is for Model Runner V2.

vLLM's rejection sampling spends a request's random numbers differently for each draft. Here each
position is drawn as with no drafter, and a draft is accepted only where it equals the draw. For a
greedy draft, the default, that happens just as often as under rejection sampling.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from draftgate.engine.patches.replacing import replaced

_READ = """target_logits draft_sampled cu_num_logits pos expanded_idx_mapping temperature seed
    num_speculative_steps use_fp64"""


def patch_rejection(module: ModuleType) -> None:
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    verify = module.RejectionSampler._verify
    bind_step = _binder(verify, "idx_mapping_np")
    bind = _binder(module.rejection_sample, *_READ.split())

    def match_draws(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        given = bind(*args, **kwargs)
        drawn = gumbel_sample(
            given["target_logits"],
            given["expanded_idx_mapping"],
            given["temperature"],
            given["seed"],
            given["pos"],
            apply_temperature=False,
            is_drafting=False,
            use_fp64=given["use_fp64"],
        )
        width = given["num_speculative_steps"] + 1
        return _accept(drawn, given["draft_sampled"], given["cu_num_logits"], width)

    @functools.wraps(verify)
    def verify_seeded(self: Any, *args: Any, **kwargs: Any) -> Any:
        requests = bind_step(self, *args, **kwargs)["idx_mapping_np"]
        if not (self.sampler.sampling_states.any_explicit_seed(requests) and _is_exact(self)):
            return verify(self, *args, **kwargs)
        with replaced(module, "rejection_sample", match_draws):
            return verify(self, *args, **kwargs)

    module.RejectionSampler._verify = verify_seeded


def _binder(function: Callable[..., Any], *needed: str) -> Callable[..., dict[str, Any]]:
    """Gives a call's arguments by name. A missing one fails the patch, and not a step."""
    signature = inspect.signature(function)
    if missing := set(needed) - signature.parameters.keys():
        raise TypeError(f"{function.__name__} takes no {', '.join(sorted(missing))}")
    return lambda *args, **kwargs: signature.bind(*args, **kwargs).arguments


def _is_exact(sampler: Any) -> bool:
    """A lossy verifier and a watermark draw by rules of their own."""
    return (
        sampler.synthetic_conditional_rates is None
        and sampler.watermark_key is None
        and not getattr(sampler, "fly_window_size", 0)
    )


def _accept(drawn: Any, inputs: Any, starts: Any, width: int) -> tuple[Any, Any]:
    """Each request's draws, and how many of them count. It never waits for the device.

    `inputs` holds the token that each row was fed, which is the draft for the row before it.
    """
    import torch

    rows = starts[:-1, None] + torch.arange(width, device=starts.device)
    is_own = rows < starts[1:, None]
    rows = rows.clamp(max=len(drawn) - 1)
    agrees = (drawn[rows[:, :-1]] == inputs[rows[:, 1:]]) & is_own[:, 1:]
    return drawn[rows], (agrees.cumprod(1).sum(1) + 1).to(torch.int32)
