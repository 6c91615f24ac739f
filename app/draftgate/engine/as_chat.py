"""Gives Responses and Anthropic requests the chat form that vLLM itself gives them.

`python -m draftgate.engine.as_chat IN OUT` reads a JSON list of routes and bodies, with a model
and its options. It writes for each the chat request, or null. It starts no engine.
"""

import inspect
import json
import sys
import traceback
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from draftgate.engine import anthropic_choices
from draftgate.engine.patches import hooks

Body = dict[str, Any]


def from_anthropic(body: Body, choices: Body) -> Body:
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    request = AnthropicMessagesRequest(**body)
    chat = AnthropicServingMessages.to_chat_completion_request(request, **choices)
    converted: Body = chat.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return converted


def from_responses(body: Body) -> Body:
    from vllm.entrypoints.openai.responses import utils
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    request = ResponsesRequest(**body)
    if request.previous_response_id:
        raise ValueError("the response that it continues is gone")
    # Before 0.36 it takes the server's template and format, and has no field for the effort.
    defaults = (None, "auto") if inspect.signature(request.build_chat_params).parameters else ()
    params = request.build_chat_params(*defaults)
    template = dict(params.chat_template_kwargs)
    template.setdefault("reasoning_effort", getattr(params, "reasoning_effort", None))
    own = ("add_generation_prompt", "continue_final_message", "reasoning_effort")
    tools = utils.construct_tool_dicts(request.tools, request.tool_choice)
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        choice = {"type": "function", "function": {"name": choice["name"]}}
    wanted = (body.get("text") or {}).get("format")
    if wanted and wanted["type"] == "json_schema":
        schema = {"name": wanted["name"], "schema": wanted["schema"]}
        wanted = {"type": "json_schema", "json_schema": schema}
    messages = utils.construct_input_messages(
        request_instructions=request.instructions, request_input=request.input
    )
    return {
        **body,
        **{key: template.pop(key, None) for key in own},
        "messages": [_chat_message(message) for message in to_jsonable_python(messages)],
        "chat_template_kwargs": template or None,
        "max_tokens": request.max_output_tokens,
        "tools": tools or None,
        "tool_choice": choice if tools else None,
        "response_format": wanted,
    }


def _chat_message(message: Body) -> Body:
    """vLLM's templates take the Responses API's parts, and its chat route does not."""

    def part(given: Body) -> Body:
        if given["type"] == "input_image":
            return {"type": "image_url", "image_url": {"url": given["image_url"]}}
        is_text = given["type"] in ("input_text", "output_text")
        return {"type": "text", "text": given["text"]} if is_text else given

    content = message.get("content")
    return message | {"content": list(map(part, content))} if isinstance(content, list) else message


def as_chats(requests: list[tuple[str, Body]], model: str | None, options: Body) -> list[Any]:
    def convert(choices: Body) -> list[Any]:
        return [as_chat(route, body, choices) for route, body in requests]

    chats = convert(anthropic_choices.FOR_ANY_MODEL)
    # Finding a server's choices takes its tokenizer, and most requests do not depend on them.
    if model and convert(anthropic_choices.OTHERS) != chats:
        return convert(anthropic_choices.of_server(model, options))
    return chats


def as_chat(route: str, body: Body, choices: Body = anthropic_choices.FOR_ANY_MODEL) -> Any:
    try:
        chat = from_anthropic(body, choices) if route == "/v1/messages" else from_responses(body)
        return to_jsonable_python(chat)
    except Exception as error:
        if _is_our_call(error):
            raise
        return None  # vLLM's validators raise many kinds.


def _is_our_call(error: Exception) -> bool:
    """Whether this vLLM lacks a name that we use, or takes other arguments: no request's fault."""
    *_, last = traceback.extract_tb(error.__traceback__)
    ours = last.filename == __file__ and isinstance(error, TypeError | AttributeError)
    return ours or isinstance(error, ImportError)


if __name__ == "__main__":
    hooks.install()
    source, sink = map(Path, sys.argv[1:])
    sink.write_text(json.dumps(as_chats(*json.loads(source.read_bytes()))))
