"""Makes vLLM 0.32 honour `logprob_token_ids` beside a drafter, and beside other requests.

Both rejection samplers ignore the field. Under Model Runner V1 it also replaces the logprobs of the
rest of the batch, which with a drafter kills the engine. Later versions need none of this.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from draftgate.engine.patches.replacing import replaced


def patch_sampler_v1(module: ModuleType) -> None:
    forward = module.Sampler.forward

    @functools.wraps(forward)
    def sample(self: Any, logits: Any, sampling_metadata: Any, *args: Any, **kwargs: Any) -> Any:
        if not sampling_metadata.logprob_token_ids:
            return forward(self, logits, sampling_metadata, *args, **kwargs)
        with _gathering_named(self, sampling_metadata, len(logits)) as unnamed:
            return forward(self, logits, unnamed, *args, **kwargs)

    module.Sampler.forward = sample


def patch_rejection_v1(module: ModuleType) -> None:
    forward = module.RejectionSampler.forward

    @functools.wraps(forward)
    def verify(
        self: Any, drafts: Any, probs: Any, logits: Any, metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not metadata.logprob_token_ids:
            return forward(self, drafts, probs, logits, metadata, *args, **kwargs)
        with _gathering_named(self.sampler, metadata, len(drafts.num_draft_tokens)) as unnamed:
            return forward(self, drafts, probs, logits, unnamed, *args, **kwargs)

    module.RejectionSampler.forward = verify


@contextmanager
def _gathering_named(sampler: Any, metadata: Any, requests: int) -> Iterator[Any]:
    """Yields metadata that asks for top logprobs only. The named ones take their rows' place."""
    gather_top = sampler.gather_logprobs

    def gather(logprobs: Any, num_logprobs: int, token_ids: Any) -> Any:
        each = len(logprobs) // requests  # With drafts, every request has the longest one's rows.
        rows = {
            request * each + position: ids
            for request, ids in metadata.logprob_token_ids.items()
            for position in range(each)
        }
        named = sampler.gather_specific_token_logprobs(logprobs, rows, token_ids)
        return _merged(gather_top(logprobs, num_logprobs, token_ids), named, list(rows))

    top = metadata.max_num_logprobs or 0
    with replaced(sampler, "gather_logprobs", gather):
        yield dataclasses.replace(metadata, logprob_token_ids=None, max_num_logprobs=top)


def _merged(top: Any, named: Any, rows: list[int]) -> Any:
    """`top`, with some rows from `named`. No request reads as far as the padding."""
    import torch

    width = max(top.logprobs.shape[1], named.logprobs.shape[1])
    chosen = torch.zeros(len(top.logprobs), 1, dtype=torch.bool)
    chosen[rows] = True
    chosen = chosen.to(top.logprobs.device, non_blocking=True)

    def merge(*tables: Any) -> Any:
        padded = (torch.nn.functional.pad(table, (0, width - table.shape[1])) for table in tables)
        return torch.where(chosen, *padded)

    return top._replace(
        logprob_token_ids=merge(named.logprob_token_ids, top.logprob_token_ids),
        logprobs=merge(named.logprobs, top.logprobs),
    )


def patch_rejection_v2(module: ModuleType) -> None:
    verify = module.RejectionSampler._verify_in_chunks
    if "max_num_logprobs" not in (signature := inspect.signature(verify)).parameters:
        raise AttributeError("_verify_in_chunks takes no max_num_logprobs")

    @functools.wraps(verify)
    def verify_named(self: Any, logits: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        top, named = self.sampler.get_logprobs_dims(input_batch.idx_mapping_np) or (0, 0)
        if not named:
            return verify(self, logits, input_batch, *args, **kwargs)
        call = signature.bind(self, logits, input_batch, *args, **kwargs)
        call.arguments["max_num_logprobs"] = top
        score = functools.partial(
            module.compute_topk_scores,
            logprob_token_ids_state=self.sampler.logprob_token_ids_state,
            max_per_req_token_ids=named,
        )
        with replaced(module, "compute_topk_scores", _by_chunk(score, input_batch)):
            return verify(*call.args, **call.kwargs)

    module.RejectionSampler._verify_in_chunks = verify_named


def _by_chunk(score: Callable[..., Any], input_batch: Any) -> Callable[..., Any]:
    """Tells `score` whose rows it has, as the batch's chunks come in order."""
    left = input_batch.expanded_idx_mapping

    def score_chunk(logits: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal left
        owners, left = left[: len(logits)], left[len(logits) :]
        return score(logits, *args, expanded_idx_mapping=owners, **kwargs)

    return score_chunk
