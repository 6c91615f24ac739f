"""Gives every stream of `/v1/responses` an end.

vLLM drops the connection when a request fails, and never closes the stream of a background
response that failed or was cancelled.
"""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

from openai.types.responses import ResponseErrorEvent

logger = logging.getLogger("vllm.draftgate")

_LAST = ("response.completed", "response.incomplete", "response.failed", "error")
_NO_EVENTS = (
    "This response has no events to stream: only one that was made with `background` and `stream` "
    "has, unless its engine failed. Ask for it without `stream`."
)


def end_streams(app: Any) -> bool:
    if not (serving := getattr(app.state, "openai_serving_responses", None)):
        return False
    generate, retrieve = serving.responses_stream_generator, serving.retrieve_responses

    def error_event(cause: Exception | str, number: int) -> ResponseErrorEvent:
        error = serving.create_error_response(cause).error.model_dump()
        # With `error` too, by which clients and the gateway know its status.
        fields = {"code": error["type"], "message": error["message"], "error": error}
        return ResponseErrorEvent(type="error", sequence_number=number, **fields)

    async def generate_to_an_end(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        count = 0
        try:
            async with contextlib.aclosing(generate(*args, **kwargs)) as events:
                async for event in events:
                    count += 1
                    yield event
        except Exception as error:
            logger.exception("A response's stream failed")
            yield error_event(error, count)

    async def replay(response_id: str, starting_after: int | None = None) -> AsyncIterator[Any]:
        task = serving.background_tasks.get(response_id)
        events, news = serving.event_store.get(response_id) or ((), None)
        number = 0 if starting_after is None else max(0, starting_after + 1)
        while True:
            while number < len(events):
                yield events[number]
                number += 1
            if not (task and news) or task.done():
                break
            news.clear()
            await news.wait()
        if not events or events[-1].type not in _LAST:
            yield error_event("The response was cancelled.", len(events))

    async def retrieve_if_streamed(response_id: str, starting_after: Any, stream: Any) -> Any:
        exists = stream and response_id in serving.response_store
        if exists and response_id not in serving.event_store:
            return serving.create_error_response(_NO_EVENTS, param="stream")
        return await retrieve(response_id, starting_after, stream)

    serving.responses_background_stream_generator = replay
    serving.responses_stream_generator = generate_to_an_end
    serving.retrieve_responses = retrieve_if_streamed
    return True
