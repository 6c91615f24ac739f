"""Sits between vLLM's serving layer and its engine, to note a stream's outputs and replay them.

The serving layer gets the earlier outputs in the pieces that they first came in, so its tool and
reasoning parsers arrive at the same state. The engine then goes on from the earlier tokens.
"""

import asyncio
import copy
import importlib
from array import array
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.sampling_params import RequestOutputKind

from draftgate.engine.continuation import outputs
from draftgate.engine.continuation.core import EARLIER
from draftgate.engine.continuation.journal import Delta, Journal, Output, Prompt, current
from draftgate.engine.lookup import predictions
from draftgate.engine.tenants.context import visit

_COMPLETIONS = "vllm.entrypoints.openai.completion.serving"
_REPLAYED_AT_ONCE = 32
"""Then other streams get a turn."""
_LOGPROB_CONTEXT = 4
"""vLLM spells a token that is part of a character from so many before it."""
_TOO_SHORT = "the context is now too short for it"

Outputs = AsyncGenerator[Any]


@dataclass
class _Choice:
    deltas: list[Delta] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return bool(self.deltas and self.deltas[-1].finish_reason)

    @property
    def tokens(self) -> list[int]:
        return [token for delta in self.deltas for token in delta.tokens]


_choices: ContextVar[dict[int, _Choice] | None] = ContextVar("earlier choices", default=None)
"""By index, while their request is handed to the engine."""


class Generation:
    def __init__(self, engine: Any, adapter_digest: Callable[[Any], str], has_tools: bool) -> None:
        """With `has_tools`, the server itself may call tools between a response's turns."""
        self._engine, self._adapter_digest, self._has_tools = engine, adapter_digest, has_tools
        self._generate = engine.generate
        self._finished: set[str] = set()

    def attach(self) -> None:
        engine, serving = self._engine, importlib.import_module(_COMPLETIONS)
        processor, core = engine.output_processor, engine.engine_core
        add, submit, merge = (
            processor.add_request,
            core.add_request_async,
            serving.merge_async_iterators,
        )
        finish = processor._finish_request

        def add_request(request: Any, *args: Any, **kwargs: Any) -> None:
            add(request, *args, **kwargs)
            if choices := _choices.get():
                state = processor.request_states[request.request_id]
                if (choice := choices.get(state.request_index)) and choice.is_finished:
                    state.parent_req.child_requests.discard(request.request_id)
                    finish(state)
                    self._finished.add(request.request_id)
                elif choice:
                    _go_on(request, state, choice)

        async def add_request_async(request: Any) -> None:
            if request.request_id in self._finished:
                self._finished.remove(request.request_id)
            else:
                await submit(request)

        def merge_async_iterators(*generators: Outputs) -> Any:
            journal = current.get()
            if not (journal and journal.is_open and len(generators) > 1):
                return merge(*generators)
            journal.is_merged = True
            return _merged(journal, generators, merge)

        processor.add_request, core.add_request_async = add_request, add_request_async
        serving.merge_async_iterators = merge_async_iterators  # type: ignore[attr-defined]
        engine.generate = self.generate

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **kwargs: Any) -> Any:
        live = self._generate(prompt, sampling_params, request_id, **kwargs)
        if not ((journal := current.get()) and journal.is_open):
            return live
        text, tokens, _ = extract_prompt_components(self._engine.model_config, prompt)
        is_stream = sampling_params.output_kind == RequestOutputKind.DELTA
        if not (is_stream and tokens and outputs.can_be_noted(sampling_params)):
            journal.close()
            return live
        adapter = kwargs.get("lora_request")
        digest = outputs.prompt_digest(
            prompt, tokens, sampling_params, adapter and self._adapter_digest(adapter)
        )
        request = {"request_id": request_id, "prompt": text, "prompt_token_ids": tokens}
        journal.calls += 1
        call = _Call(journal, journal.calls - 1, digest, sampling_params, self._engine)
        ends_notes = self._has_tools and request_id.startswith("resp_")
        return call.outputs(live, request | {"lora_request": adapter}, ends_notes=ends_notes)


@dataclass
class _Call:
    """Of `generate`, for one prompt."""

    journal: Journal
    number: int
    digest: str
    params: Any
    engine: Any

    async def outputs(self, live: Outputs, request: dict[str, Any], *, ends_notes: bool) -> Outputs:
        journal, choices = self.journal, dict[int, _Choice]()
        async with self._watching(live):
            if prompt := journal.prompts.get(self.number):
                async for output in self._replay(prompt, request, choices):
                    yield output
                if self._is_done(choices):
                    return
                self.params.max_tokens = min(self.params.max_tokens, prompt.max_tokens)
            # Only until the first output, by when vLLM has taken the request.
            _choices.set(choices)
            is_first, is_short = True, prompt and self.params.max_tokens < prompt.max_tokens
            async for output in live:
                if is_first or not prompt:
                    is_first = False
                    _choices.set({})
                    cached = output.num_cached_tokens, output.num_cache_creation_tokens
                    if not prompt:
                        prompt = Prompt(self.number, self.digest, self.params.max_tokens, *cached)
                        journal.add(prompt)
                if is_short and _is_at_limit(output):
                    raise journal.refuse(_TOO_SHORT)
                output.num_cached_tokens = prompt.cached_tokens
                output.num_cache_creation_tokens = prompt.cache_creation_tokens
                if ends_notes and output.finished:
                    journal.close()  # A tool must not be called twice.
                elif not journal.is_merged:
                    _note(journal, self.number, output)
                yield output

    @asynccontextmanager
    async def _watching(self, live: Outputs) -> AsyncGenerator[None]:
        try:
            yield
        except Exception:
            self.journal.has_lost_engine = self.engine.errored
            raise
        finally:
            await live.aclose()

    async def _replay(
        self, prompt: Prompt, request: dict[str, Any], choices: dict[int, _Choice]
    ) -> Outputs:
        journal, own = self.journal, visit.get()
        if prompt.digest != self.digest:
            raise journal.refuse("its prompt, its adapter or its settings are no longer the same")
        entries = [entry for entry in journal.earlier if entry.prompt == self.number]
        if own:
            own.prompt_tokens += len(request["prompt_token_ids"])
            own.counted_prompts.add(request["request_id"])
        for count, entry in enumerate(entries, 1):
            for delta in entry.deltas:
                choices.setdefault(delta.index, _Choice()).deltas.append(delta)
                if own:
                    own.output_tokens += len(delta.tokens)
            if entry.predicted:
                predictions.go_on_from(entry.predicted)
            is_last = count == len(entries) and self._is_done(choices)
            yield outputs.replayed(entry, prompt, finished=is_last, **request)
            if not count % _REPLAYED_AT_ONCE:
                await asyncio.sleep(0)
        unfinished = (choice for choice in choices.values() if not choice.is_finished)
        if any(len(choice.tokens) >= self.params.max_tokens for choice in unfinished):
            raise journal.refuse(_TOO_SHORT)

    def _is_done(self, choices: dict[int, _Choice]) -> bool:
        return bool(sum(choice.is_finished for choice in choices.values()) == self.params.n)


def _is_at_limit(output: Any) -> bool:
    return any(choice.finish_reason == "length" for choice in output.outputs)


def _note(journal: Journal, number: int, output: Any) -> None:
    if (deltas := outputs.deltas_of(output)) is not None:
        journal.add(Output(number, deltas, predictions.counts_so_far()))


async def _merged(journal: Journal, generators: tuple[Outputs, ...], merge: Any) -> Outputs:
    """vLLM takes several prompts' outputs in no fixed order, so that order is noted too."""
    try:
        for entry in journal.earlier:
            yield entry.prompt, await anext(generators[entry.prompt])
        async with aclosing(merge(*generators)) as merged:
            async for number, output in merged:
                _note(journal, number, output)
                yield number, output
    finally:
        for generator in generators:
            with suppress(RuntimeError):  # vLLM's merging has cancelled one that is waiting.
                await generator.aclose()


def _go_on(request: Any, state: Any, choice: _Choice) -> None:
    """Brings a sequence's detokenizer to where it was, and sends its tokens along to the engine."""
    tokens, text = choice.tokens, "".join(delta.text for delta in choice.deltas)
    stop = state.detokenizer.update(tokens, False)
    if stop or state.detokenizer.get_next_output_text(False, True) != text:
        raise ValueError("This stream cannot be continued: its tokens now spell another text.")
    state.sent_tokens_offset = len(tokens)
    if (logprobs := state.logprobs_processor.logprobs) is not None:
        earlier = [at for delta in choice.deltas for at in delta.logprobs or ()]
        for at in outputs.restored(earlier[-_LOGPROB_CONTEXT:]):
            logprobs.append(at)
    # The choices of a request may share their parameters.
    params = request.sampling_params = copy.copy(request.sampling_params)
    params.extra_args = {**(params.extra_args or {}), EARLIER: array("i", tokens).tobytes()}
