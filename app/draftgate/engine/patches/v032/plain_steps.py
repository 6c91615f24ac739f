"""What a skipped step does in vLLM's Model Runner V1. Each function fails first if it cannot."""

from collections.abc import Callable
from typing import Any, NamedTuple


def no_drafts(runner: Any) -> Callable[..., Any]:
    """A `propose_draft_token_ids` that proposes nothing.

    vLLM's own way out, for an input too long for the drafter, has the target verify a row of zeros.
    """
    if not runner.use_async_scheduling:
        return lambda _, sampled, *__: [[] for _ in range(len(sampled))]
    prepare = runner.drafter.prepare_next_token_ids_padded
    hand_over, discarded = runner._copy_valid_sampled_token_count, runner.discard_request_mask

    def propose(_: Any, sampled: Any, *__: Any) -> Any:
        # The next step is already scheduled, and gets its input tokens from here.
        hand_over(*prepare(sampled, runner.requests, runner.input_batch, discarded.gpu))
        return sampled.new_empty((len(sampled), 0))

    return propose


class _Undrafted(NamedTuple):
    """As much of a `SpecDecodeMetadata` as a step with no drafts reads."""

    logits_indices: Any


def sample_plainly(runner: Any, skipping: Callable[[], bool]) -> None:
    """With a drafter configured, V1 runs its rejection sampler even on a step with no drafts."""
    describe, sample = runner._calc_spec_decode_metadata, runner._sample
    starts, sampler = runner.query_start_loc, runner.sampler

    def describe_drafts(num_draft_tokens: Any, *args: Any, **kwargs: Any) -> Any:
        if skipping() and not num_draft_tokens.any():
            return _Undrafted(starts.gpu[1 : len(num_draft_tokens) + 1] - 1)
        return describe(num_draft_tokens, *args, **kwargs)

    def sample_step(logits: Any, drafts: Any) -> Any:
        if not isinstance(drafts, _Undrafted):
            return sample(logits, drafts)
        runner.input_batch.update_async_output_token_ids()
        # The very call by which the rejection sampler gets the token after the drafts.
        return sampler(logits, runner.input_batch.sampling_metadata, predict_bonus_token=True)

    runner._calc_spec_decode_metadata, runner._sample = describe_drafts, sample_step
