"""Runs in each worker: puts copies among the drafts, on the device, and never waits for it.

Every rank has the same tokens and gets the same order, so all end with the same drafts.
"""

import copy
import dataclasses
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

from draftgate.engine.patches.replacing import replaced
from draftgate.messages.steering import SETTINGS_VARIABLE, LengthSettings, LookupOrder
from draftgate.speculation.lookup.matches import SIZES

Propose = Callable[..., Any]


def keep_history_on_device(module: ModuleType) -> None:
    """vLLM keeps the tokens in host memory, unless its own drafter searches them."""
    kind = module.RequestState
    if "use_dense_all_token_ids" not in kind.__init__.__code__.co_varnames:
        raise AttributeError("`RequestState` takes no `use_dense_all_token_ids`")

    def build(*args: Any, **kwargs: Any) -> Any:
        if _may_search():
            kwargs["use_dense_all_token_ids"] = True
        return kind(*args, **kwargs)

    module.RequestState = build  # type: ignore[attr-defined]


def _may_search() -> bool:
    settings = LengthSettings.model_validate_json(os.environ.get(SETTINGS_VARIABLE, "{}"))
    return settings.lookup is not False and not settings.no_copies


class MergerV2:
    def __init__(self, runner: Any, module: ModuleType) -> None:
        import torch

        self._module, self._states, self._runner = module, runner.req_states, runner
        self._output = _with_matches(module.AsyncOutput)
        self._last_token = runner.vocab_size - 1
        self._finder = _gpu_lookup(runner) if _may_search() else None
        self._matches = torch.zeros_like(self._states.total_len.gpu, dtype=torch.int64)
        """By request slot, as in `IdsWithReport.matches`."""
        self._has_matches = False

    def __call__(self, order: LookupOrder, propose: Propose, *args: Any, **kwargs: Any) -> Any:
        import torch

        length = kwargs["num_speculative_tokens"]
        head = kwargs["num_speculative_tokens"] = min(order.head, length)
        batch = args[0]
        last = self._states.last_sampled_tokens[batch.idx_mapping]
        drafts = propose(*args, **kwargs)
        if head < length:
            drafts = _padded(drafts[:, :head], last, drafts.shape[1])
        if order.sizes is not None and self._finder:
            copies = self._finder.propose(*args, **kwargs)
            scores = self._finder.scratch[: batch.num_reqs].amax(1)
            sizes = (scores - 1).clamp_(min=0) // (self._finder.max_model_len + 1)
            is_taken = (torch.bitwise_right_shift(order.sizes, sizes) & 1).bool()
            # The placeholder for an image may lie outside the vocabulary.
            drafts = torch.where(is_taken[:, None], copies.clamp(0, self._last_token), drafts)
            self._matches[batch.idx_mapping] = torch.where(is_taken, sizes, -sizes)
            self._has_matches = True
        if order.hints and length:
            totals = self._states.total_len.gpu[batch.idx_mapping]
            drafts = _hinted(drafts, order, batch.req_ids, totals, last)
        return drafts

    def reporting(self) -> AbstractContextManager[None]:
        """While it holds, the step's matches ride along in vLLM's own copy of its tokens."""
        if not (self._has_matches and (state := self._runner.execute_model_state)):
            return nullcontext()
        slots = state.input_batch.idx_mapping
        matches = self._matches[slots]
        self._matches.index_fill_(0, slots.long(), 0)

        def build(*args: Any, **kwargs: Any) -> Any:
            return self._output(matches, *args, **kwargs)

        return replaced(self._module, "AsyncOutput", build)


def _gpu_lookup(runner: Any) -> Any:
    """vLLM's own, run once here: a kernel that does not compile must not fail a step."""
    import torch
    from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

    config = copy.copy(runner.vllm_config)
    config.speculative_config = SimpleNamespace(
        prompt_lookup_min=SIZES[0],
        prompt_lookup_max=SIZES[-1],
        num_speculative_tokens=runner.req_states.draft_tokens.shape[1],
    )
    finder = NgramGPUSpeculator(config, runner.device, runner.req_states)
    none = torch.zeros(1, dtype=torch.int32, device=runner.device)
    batch = SimpleNamespace(num_reqs=1, idx_mapping=none.long())
    last = runner.req_states.last_sampled_tokens
    finder.propose(batch, None, None, None, None, none, none, last, None, None, None)
    return finder


def _with_matches(kind: Any) -> Any:
    import torch

    class Output(kind):  # type: ignore[misc]
        """vLLM cuts each row to the tokens that count, and so never sees the added column."""

        def __init__(self, matches: Any, *args: Any, sampler_output: Any, **kwargs: Any) -> None:
            tokens = sampler_output.sampled_token_ids
            tokens = torch.cat([tokens, matches[:, None].to(tokens.dtype)], 1)
            sampler_output = dataclasses.replace(sampler_output, sampled_token_ids=tokens)
            super().__init__(*args, sampler_output=sampler_output, **kwargs)

        def get_output(self) -> Any:
            output = super().get_output()
            output.req_ids.matches = self.sampled_token_ids[:, -1].tolist()
            return output

    return Output


class MergerV1:
    """For async scheduling. Without that, the scheduler replaces the drafts itself."""

    def __init__(self, runner: Any, is_cut: bool) -> None:
        self._runner, self._is_cut = runner, is_cut

    def __call__(self, order: LookupOrder, propose: Propose, *args: Any, **kwargs: Any) -> Any:
        from vllm.utils.torch_utils import async_tensor_h2d

        step, sampled, *rest = args
        ids, length = self._runner.input_batch.req_ids, step.num_spec_tokens_to_schedule
        counts = (sampled >= 0).sum(1, keepdim=True)
        last = sampled.gather(1, (counts - 1).clamp(min=0)).clamp(min=0)
        if order.hints:
            # Before the drafter, which takes the rejected tokens off these lengths in place.
            verified = [len(step.scheduled_spec_decode_tokens.get(key, ())) for key in ids]
            totals = rest[5].seq_lens[: len(ids)] + counts[:, 0]
            totals = totals - async_tensor_h2d(verified, sampled.device, totals.dtype)
        if not self._is_cut:
            step = copy.copy(step)
            step.num_spec_tokens_to_schedule = order.head
        drafts = _padded(propose(step, sampled, *rest, **kwargs)[:, : order.head], last, length)
        return _hinted(drafts, order, ids, totals, last) if order.hints and length else drafts

    def reporting(self) -> AbstractContextManager[None]:
        return nullcontext()


def _padded(drafts: Any, last: Any, width: int) -> Any:
    """As vLLM's own lookup pads a miss. A draft of -1 that is verified kills a CPU's engine."""
    import torch

    return torch.cat([drafts, last.to(drafts.dtype).expand(-1, width - drafts.shape[1])], 1)


def _hinted(drafts: Any, order: LookupOrder, ids: Sequence[str], totals: Any, last: Any) -> Any:
    """Takes a hint wherever it foretold a request's last token. `Text.settle` is its twin."""
    import torch
    from vllm.utils.torch_utils import async_tensor_h2d

    hints = order.hints or {}
    longest = max(len(hint.tokens) for hint in hints.values())
    table = [
        [row, hint.known, len(hint.tokens), *hint.tokens, *[0] * (longest - len(hint.tokens))]
        for row, key in enumerate(ids)
        if (hint := hints.get(key))
    ]
    if not table:
        return drafts
    sent = async_tensor_h2d(table, drafts.device, torch.int64)
    rows, known, sizes, tokens = sent[:, 0], sent[:, 1:2], sent[:, 2:3], sent[:, 3:]
    gained, last = totals[rows, None] - known, last[rows]
    foretold = tokens.gather(1, (gained - 1).clamp(0, longest - 1)) == last
    places = gained + torch.arange(drafts.shape[1], device=drafts.device)
    copies = torch.where(places < sizes, tokens.gather(1, places.clamp(0, longest - 1)), last)
    is_taken = foretold & (gained > 0) & (gained < sizes)
    return drafts.index_put((rows,), torch.where(is_taken, copies.to(drafts.dtype), drafts[rows]))
