"""OpenAI's Predicted Outputs: takes a request's `prediction` to the scheduler, and counts it."""

import json
from array import array
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from draftgate.messages.steering import PREDICTION

MOST_CHARACTERS = 1_000_000
_SHAPE = (
    '`prediction` must be {"type": "content", "content": TEXT}, where TEXT is a string or a list '
    'of {"type": "text", "text": "..."}.'
)
_ROUTES = {
    "openai_serving_chat": "create_chat_completion",
    "openai_serving_completion": "create_completion",
}


@dataclass
class _Prediction:
    tokens: bytes = b""
    counts: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The accepted and the rejected tokens of each of the request's sequences."""

    @property
    def totals(self) -> tuple[int, int]:
        counts = self.counts.values()
        return sum(accepted for accepted, _ in counts), sum(rejected for _, rejected in counts)

    @property
    def usage(self) -> dict[str, int]:
        accepted, rejected = self.totals
        return {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}


_current: ContextVar[_Prediction | None] = ContextVar("prediction", default=None)


def counts_so_far() -> tuple[int, int] | None:
    """Of the present request, if it has a prediction."""
    return own.totals if (own := _current.get()) else None


def go_on_from(counts: tuple[int, int]) -> None:
    """Takes the counts of the engines that began the present request."""
    if own := _current.get():
        own.counts[""] = max(counts, own.counts.get("", counts))


def text_of(prediction: object) -> str:
    """Raises ValueError, with what the client should send instead."""
    is_content = isinstance(prediction, dict) and prediction.get("type") == "content"
    content = prediction.get("content") if isinstance(prediction, dict) and is_content else None
    if isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(_SHAPE)
    if len(content) > MOST_CHARACTERS:
        raise ValueError(
            f"`prediction` has {len(content):,} characters, and may have {MOST_CHARACTERS:,}. "
            "Send only what the answer will hold."
        )
    # Half a surrogate pair is no text, and no answer will hold it.
    return content.encode(errors="ignore").decode()


def take_predictions(app: Any, engine: Any, are_drafted: bool) -> bool:
    """Unless they `are_drafted`, predictions are only checked, and none is accepted."""
    servings = {name: getattr(app.state, name, None) for name in _ROUTES}
    if not any(servings.values()):
        return False
    tokenize = _tokenizer(engine) if are_drafted else None
    _follow(engine)
    for name, serving in servings.items():
        if serving:
            setattr(serving, _ROUTES[name], _predicting(serving, _ROUTES[name], tokenize))
    return True


def _tokenizer(engine: Any) -> Callable[[str], Awaitable[bytes]] | None:
    from vllm.renderers import TokenizeParams

    renderer, context = engine.renderer, engine.model_config.max_model_len
    params = TokenizeParams(max_total_tokens=None, add_special_tokens=False)

    async def tokenize(text: str) -> bytes:
        prompt = await renderer.tokenize_prompt_async({"prompt": text}, params)
        return array("i", prompt["prompt_token_ids"][:context]).tobytes()

    return tokenize if renderer.tokenizer else None


def _follow(engine: Any) -> None:
    processor = engine.output_processor
    assign, process = engine.input_processor.assign_request_id, processor.process_outputs
    add, states = processor.add_request, processor.request_states

    def assign_request_id(request: Any) -> None:
        assign(request)
        if (own := _current.get()) and own.tokens and (params := request.sampling_params):
            params.extra_args = {**(params.extra_args or {}), PREDICTION: own.tokens}

    def add_request(request: Any, *args: Any, **kwargs: Any) -> None:
        add(request, *args, **kwargs)
        if (own := _current.get()) and (state := states.get(request.request_id)):
            state.draftgate_prediction = own

    def process_outputs(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            if output.trace_headers and (counts := output.trace_headers.get(PREDICTION)):
                state = states.get(output.request_id)
                if own := getattr(state, "draftgate_prediction", None):
                    accepted, rejected = map(int, counts.split())
                    own.counts[output.request_id] = accepted, rejected
        return process(outputs, *args, **kwargs)

    engine.input_processor.assign_request_id = assign_request_id
    processor.add_request, processor.process_outputs = add_request, process_outputs


def _predicting(
    serving: Any, method: str, tokenize: Callable[[str], Awaitable[bytes]] | None
) -> Callable[..., Awaitable[Any]]:
    create = getattr(serving, method)

    async def create_predicted(request: Any, *args: Any, **kwargs: Any) -> Any:
        if (given := getattr(request, "prediction", None)) is None:
            return await create(request, *args, **kwargs)
        try:
            text = text_of(given)
        except ValueError as error:
            return serving.create_error_response(str(error), param="prediction")
        own = _Prediction(await tokenize(text) if tokenize and text else b"")
        token = _current.set(own)
        try:
            answer = await create(request, *args, **kwargs)
        finally:
            _current.reset(token)
        if isinstance(answer, AsyncGenerator):
            return _stream(answer, own)
        if usage := getattr(answer, "usage", None):
            details = usage.model_dump().get("completion_tokens_details") or {}
            fields = usage.model_dump() | {"completion_tokens_details": details | own.usage}
            answer.usage = type(usage)(**fields)
        return answer

    return create_predicted


async def _stream(events: AsyncGenerator[str], own: _Prediction) -> AsyncGenerator[str]:
    # vLLM sends the request only once its stream is read, in a task of the HTTP server's.
    _current.set(own)
    async with aclosing(events):
        async for event in events:
            if '"usage":{' in event and (chunk := json.loads(event[5:])).get("usage"):
                details = chunk["usage"].get("completion_tokens_details") or {}
                chunk["usage"]["completion_tokens_details"] = details | own.usage
                yield f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"
            else:
                yield event
