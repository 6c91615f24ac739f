"""Makes vLLM 0.32 honour `logit_bias`, `min_p` and `min_tokens` beside a drafter.

Model Runner V2 does already, so there only the refusal goes.
"""

import functools
from types import ModuleType
from typing import Any

from draftgate.engine.patches.apply import outcomes
from draftgate.engine.patches.replacing import replaced

_NEEDED = ("logit_processors", "logit_processors_drafts")


class _Known:
    """A request's output, whose length leaves out the placeholders at its end."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens

    def __len__(self) -> int:
        count = len(self._tokens)
        while count and self._tokens[count - 1] == -1:
            count -= 1
        return count


class _CountsKnown:
    min_toks: dict[int, Any]

    def add_request(self, params: Any, prompt: Any, output: list[int]) -> Any:
        return super().add_request(params, prompt, _Known(output))  # type: ignore[misc]


def lift_refusal(module: ModuleType) -> None:
    refuse = module.SamplingParams._validate_spec_decode

    @functools.cache
    def workers_ignore_them() -> bool:
        return any(each.name in _NEEDED and each.result != "applied" for each in outcomes())

    def refuse_if_ignored(self: Any, config: Any) -> None:
        if (self.min_p or self.logit_bias) and workers_ignore_them():
            refuse(self, config)

    module.SamplingParams._validate_spec_decode = refuse_if_ignored


def build_all(module: ModuleType) -> None:
    """They then apply to the token after the drafts, which the plain sampler draws."""
    build, theirs = module.build_logitsprocs, module.MinTokensLogitsProcessor
    ours = type(theirs.__name__, (_CountsKnown, theirs), {})
    kinds = [ours if kind is theirs else kind for kind in module.BUILTIN_LOGITS_PROCESSORS]

    @functools.wraps(build)
    def build_logitsprocs(config: Any, device: Any, pin: bool, pools: bool, own: Any = ()) -> Any:
        if pools or own or not config.speculative_config:
            return build(config, device, pin, pools, own)
        return module.LogitsProcessors(kind(config, device, pin) for kind in kinds)

    module.build_logitsprocs = build_logitsprocs  # type: ignore[attr-defined]


def count_accepted(module: ModuleType) -> None:
    """The last step's tokens are placeholders at first, and as many as if all drafts had passed."""
    kind = module.InputBatch
    describe, fill_in = kind._make_sampling_metadata, kind.update_async_output_token_ids

    def waiting(batch: Any) -> list[Any]:
        processors: list[Any] = list(batch.logitsprocs.all)
        return [each for each in processors if isinstance(each, _CountsKnown) and each.min_toks]

    def describe_with_outputs(self: Any) -> Any:
        is_needed = self.logitsprocs_need_output_token_ids or bool(waiting(self))
        with replaced(self, "logitsprocs_need_output_token_ids", is_needed):
            return describe(self)

    def fill_in_and_count(self: Any) -> None:
        fill_in(self)
        for least in waiting(self):
            least.update_state(None)

    kind._make_sampling_metadata = describe_with_outputs
    kind.update_async_output_token_ids = fill_in_and_count


def apply_to_drafts(module: ModuleType) -> None:
    from vllm.v1.sample.logits_processor import builtin

    kind = module.RejectionSampler
    process, forward = kind.apply_logits_processors, kind.forward

    def find(metadata: Any, wanted: type) -> Any:
        return next((each for each in metadata.logitsprocs.all if isinstance(each, wanted)), None)

    @functools.wraps(process)
    def process_drafts(self: Any, logits: Any, metadata: Any, drafts: Any) -> Any:
        counts = drafts.num_draft_tokens
        if (bias := find(metadata, builtin.LogitBiasLogitsProcessor)) and bias.biases:
            logits += _for_drafts(
                bias.apply(logits.new_zeros(len(counts), logits.shape[1])), drafts
            )
        logits = process(self, logits, metadata, drafts)
        floor = find(metadata, builtin.MinPLogitsProcessor)
        if floor and floor.min_p_count and not metadata.all_greedy:
            # A probability of min_p times the largest, in logits before the temperature.
            gap = _for_drafts(floor.min_p.log() * metadata.temperature[:, None], drafts)
            logits.masked_fill_(logits < logits.amax(1, keepdim=True) + gap, float("-inf"))
        return logits

    @functools.wraps(forward)
    def count_drafts(self: Any, drafts: Any, probs: Any, logits: Any, metadata: Any) -> Any:
        least = find(metadata, builtin.MinTokensLogitsProcessor)
        if not (least and least.min_toks):
            return forward(self, drafts, probs, logits, metadata)
        with replaced(least, "apply", functools.partial(_after, least, drafts.num_draft_tokens)):
            return forward(self, drafts, probs, logits, metadata)

    kind.apply_logits_processors, kind.forward = process_drafts, count_drafts


def _for_drafts(by_request: Any, drafts: Any) -> Any:
    ends = drafts.cu_num_draft_tokens
    counts, total = ends.diff(prepend=ends.new_zeros(1)), sum(drafts.num_draft_tokens)
    return by_request.repeat_interleave(counts, dim=0, output_size=total)


def _after(least: Any, counts: list[int], logits: Any) -> Any:
    """vLLM forgets that the drafts count towards `min_tokens` for the token that follows them."""
    left = {row: (tokens - counts[row], *rest) for row, (tokens, *rest) in least.min_toks.items()}
    with replaced(least, "min_toks", left):
        return least.apply_with_spec_decode(logits, [1] * len(counts))
