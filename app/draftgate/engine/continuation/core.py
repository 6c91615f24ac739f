"""Runs in EngineCore and the workers: a request starts with its earlier tokens as its own output.

That is the state of one that vLLM has preempted, so penalties, `min_tokens` and Model Runner V2's
seeds follow by themselves. A grammar and Model Runner V1 have to be told.
"""

import functools
from array import array
from types import ModuleType
from typing import Any

from draftgate.engine.patches.replacing import replaced

EARLIER = "draftgate_earlier"
"""In a request's `extra_args`, its earlier tokens. They are bytes, which no client can send."""


def restore_outputs(module: ModuleType) -> None:
    kind = module.Request
    build, append = kind.from_engine_core_request.__func__, kind.append_output_token_ids

    @functools.wraps(build)
    def from_engine_core_request(*args: Any, **kwargs: Any) -> Any:
        request = build(*args, **kwargs)
        extra = request.sampling_params and request.sampling_params.extra_args
        # Taken out, or vLLM's report of a crash would write them to the log.
        if extra and isinstance(packed := extra.pop(EARLIER, None), bytes):
            request.draftgate_earlier = array("i", packed).tolist()
            append(request, request.draftgate_earlier)
            request.prefill_stats = None  # They assume that nothing beyond the prompt is cached.
        return request

    kind.from_engine_core_request = classmethod(from_engine_core_request)


def advance_grammars(module: ModuleType) -> None:
    """A grammar is compiled in the background, and is first sure to be there for its first mask."""
    kind = module.StructuredOutputManager
    fill, accept = kind.grammar_bitmask, kind.accept_tokens

    @functools.wraps(fill)
    def grammar_bitmask(self: Any, requests: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        for request in map(requests.__getitem__, ids):
            earlier = getattr(request, "draftgate_earlier", None)
            if earlier and not hasattr(request, "draftgate_fits"):
                request.draftgate_fits = accept(self, request, earlier)
        return fill(self, requests, ids, *args, **kwargs)

    @functools.wraps(accept)
    def accept_tokens(self: Any, request: Any, tokens: Any) -> Any:
        return getattr(request, "draftgate_fits", True) and accept(self, request, tokens)

    kind.grammar_bitmask, kind.accept_tokens = grammar_bitmask, accept_tokens


def send_outputs_v1(module: ModuleType) -> None:
    """Model Runner V1 takes a request that is new to it to have no output."""
    kind = module.NewRequestData
    build = kind.from_request.__func__

    @functools.wraps(build)
    def from_request(cls: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        data = build(cls, request, *args, **kwargs)
        if earlier := getattr(request, "draftgate_earlier", None):
            data.draftgate_earlier = earlier
        return data

    kind.from_request = classmethod(from_request)


def take_outputs_v1(module: ModuleType) -> None:
    update, make_state = module.GPUModelRunner._update_states, module.CachedRequestState

    @functools.wraps(update)
    def _update_states(runner: Any, step: Any) -> Any:
        new = step.scheduled_new_reqs
        earlier = {r.req_id: r.draftgate_earlier for r in new if hasattr(r, "draftgate_earlier")}
        if not earlier:
            return update(runner, step)

        def make_with_outputs(**fields: Any) -> Any:
            if tokens := earlier.get(fields["req_id"]):
                fields["output_token_ids"] = list(tokens)
                if fields["generator"]:
                    _skip_draws(runner, fields["generator"], len(tokens))
            return make_state(**fields)

        with replaced(module, "CachedRequestState", make_with_outputs):
            return update(runner, step)

    module.GPUModelRunner._update_states = _update_states


def _skip_draws(runner: Any, generator: Any, count: int) -> None:
    """A seeded request draws once for each token. A GPU's generator can jump ahead."""
    import torch

    def draw() -> None:
        logits = torch.zeros(1, runner.input_batch.vocab_size, device=runner.device)
        runner.sampler.topk_topp_sampler(logits, {0: generator}, None, None)

    if generator.device.type == "cpu":
        for _ in range(count):
            draw()
    else:
        before = generator.get_offset()
        draw()
        generator.set_offset(before + count * (generator.get_offset() - before))
