"""What `answers/seeds.py` does, for Model Runner V1.

There a seeded request has a generator, which makes one draw for each token.
"""

import dataclasses
import functools
import itertools
from types import ModuleType
from typing import Any

from draftgate.engine.patches.replacing import replaced


def patch_rejection(module: ModuleType) -> None:
    forward = module.RejectionSampler.forward

    @functools.wraps(forward)
    def verify(self: Any, drafts: Any, probs: Any, logits: Any, metadata: Any) -> Any:
        if not metadata.generators or self.synthetic_mode:
            return forward(self, drafts, probs, logits, metadata)
        draws = _Draws(module, self.sampler.topk_topp_sampler, metadata.generators)
        with (
            replaced(self.sampler.topk_topp_sampler, "forward", draws.note_last_logits),
            replaced(module, "rejection_sample", draws.verify),
        ):
            unseeded = dataclasses.replace(metadata, generators={})
            return forward(self, drafts, probs, logits, unseeded)

    module.RejectionSampler.forward = verify


class _Draws:
    """One step. vLLM samples the batch as if none had a seed, and this redraws those that have."""

    def __init__(self, module: ModuleType, sampler: Any, generators: dict[int, Any]) -> None:
        self._truncate, self._reject = module.apply_top_k_top_p, module.rejection_sample
        self._sample, self._generators = sampler.forward, generators
        self._last: dict[int, Any] = {}
        """By request, the logits after its last draft."""

    def note_last_logits(self, logits: Any, generators: Any, k: Any, p: Any) -> Any:
        truncated = self._truncate(logits.clone(), k, p)
        self._last = {request: truncated[request] for request in self._generators}
        return self._sample(logits, generators, k, p)

    def verify(self, ids: Any, counts: list[int], *args: Any, **kwargs: Any) -> Any:
        import torch

        output, logits = self._reject(ids, counts, *args, **kwargs), args[3]
        drafts, starts = ids.tolist(), [0, *itertools.accumulate(counts)]
        left = dict(self._generators)
        for request in left:
            output[request] = -1
        # A position at a time, so that no generator draws for a token that is then dropped.
        for at in range(output.shape[1]):
            rows = [logits[starts[r] + at] if at < counts[r] else self._last[r] for r in left]
            drawn, _ = self._sample(torch.stack(rows), dict(enumerate(left.values())), None, None)
            output[list(left), at] = drawn.to(output.dtype)
            for request, token in zip(list(left), drawn.tolist(), strict=True):
                if at == counts[request] or token != drafts[starts[request] + at]:
                    del left[request]
            if not left:
                break
        return output


def patch_runner(module: ModuleType) -> None:
    """vLLM draws for an unfinished prompt too, then rewinds, which a CPU's generator cannot."""
    sample = module.GPUModelRunner.sample_tokens

    @functools.wraps(sample)
    def sample_tokens(runner: Any, *args: Any, **kwargs: Any) -> Any:
        generators, unfinished = runner.input_batch.generators, runner.discard_request_mask.np
        resting = {row: generators.pop(row) for row in list(generators) if unfinished[row]}
        try:
            return sample(runner, *args, **kwargs)
        finally:
            generators.update(resting)

    module.GPUModelRunner.sample_tokens = sample_tokens
