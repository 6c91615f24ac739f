"""Tokens by tenant, counted as they are made, so that a client's leaving hides none."""

from collections import Counter
from typing import Any

from draftgate.engine.tenants.context import Visit, visit
from draftgate.messages.tenants import Usage


class TokenCounts:
    def __init__(self) -> None:
        self._prompts: Counter[str] = Counter()
        self._outputs: Counter[str] = Counter()

    @property
    def totals(self) -> dict[str, Usage]:
        return {
            tenant: Usage(count, self._outputs[tenant]) for tenant, count in self._prompts.items()
        }

    def attach(self, engine: Any) -> None:
        processor = engine.output_processor
        add, process = processor.add_request, processor.process_outputs
        states = processor.request_states

        def add_request(request: Any, *args: Any, **kwargs: Any) -> None:
            add(request, *args, **kwargs)
            if (own := visit.get()) and (state := states.get(request.request_id)):
                state.draftgate_visit = own
                # The choices of one request share its prompt.
                is_counted = state.request_index or state.external_req_id in own.counted_prompts
                prompt = 0 if is_counted else state.prompt_len
                if "-beam-" in state.external_req_id:
                    prompt *= not _continues_a_beam(own, tuple(state.prompt_token_ids or ()))
                own.prompt_tokens += prompt
                self._prompts[own.tenant] += prompt

        def process_outputs(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            for output in outputs:
                own = getattr(states.get(output.request_id), "draftgate_visit", None)
                if own and output.pooling_output is None:
                    own.output_tokens += (count := len(output.new_token_ids))
                    self._outputs[own.tenant] += count
            return process(outputs, *args, **kwargs)

        processor.add_request, processor.process_outputs = add_request, process_outputs


def _continues_a_beam(own: Visit, tokens: tuple[int, ...]) -> bool:
    """A beam search sends each beam again at each step, one token longer."""
    own.beams.add(hash(tokens))
    return own.output_tokens > 0 and hash(tokens[:-1]) in own.beams
