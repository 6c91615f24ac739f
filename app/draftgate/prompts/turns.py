"""A recorded conversation, as the messages that await the model's answer."""

import json
import re
from typing import Any

from draftgate.capture.records import MESSAGES, RESPONSES
from draftgate.prompts.values import Object, field_name, is_chat, objects, unquoted

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    "human": "user",
    "function_call": "assistant",
    "observation": "tool",
}
_RESPONSES_TYPES = (
    *("input_text", "input_image", "input_file", "output_text"),
    *("function_call", "function_call_output", "reasoning"),
)
_ANTHROPIC_TYPES = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_DATED = re.compile(r"_\d{8}$")


def conversation(turns: list[Object]) -> list[Object]:
    messages = [_message(turn, number) for number, turn in enumerate(turns)]
    # The recorded answer is the model's to write. Templates also refuse an answer that comes first.
    while messages and messages[-1]["role"] in ("assistant", "system"):
        messages.pop()
    while messages and messages[0]["role"] == "assistant":
        del messages[0]
    return messages


def earlier_turns(history: Any) -> list[Object]:
    """From messages, or pairs of a question and its answer. Empty if it is anything else."""
    if is_chat(history) or not isinstance(history, list):
        return objects(history)
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
        return []
    roles = ("user", "assistant")
    return [{"role": roles[n], "content": text} for pair in history for n, text in enumerate(pair)]


def is_tool(turn: Object) -> bool:
    """Langfuse's LangChain handler logs each of a request's tools as a message."""
    content = turn.get("content") if turn.get("role") == "tool" else None
    return isinstance(content, dict) and bool(content.keys() & {"function", "input_schema"})


def _message(turn: Object, number: int) -> Object:
    message = _named(turn)
    role = message.pop("from", None) or message.get("role") or message.pop("type", None)
    if not (known := _ROLES.get(field_name(str(role).lower()))):
        raise ValueError(f"a message's role is {role!r:.60}: give system, user or assistant")
    if "value" in message:
        message = {"content": message["value"]}
    if "content" not in message and known != "assistant":
        raise ValueError(f"a {known} message has no `content` (ShareGPT's `value`). Add it")
    parts = list(map(_named, objects(message.get("content"))))
    if any("value" in part for part in parts):
        message = _from_parts(parts, number)
    return {**message, "role": known}


def _named(written: Object) -> Object:
    return {field_name(key): value for key, value in written.items() if value is not None}


def _from_parts(parts: list[Object], number: int) -> Object:
    """In LLaMA-Factory's messages, text, reasoning, calls and files are parts with a `value`."""
    content: list[Object] = []
    message: Object = {}
    for index, part in enumerate(parts):
        match part.get("type"), part.get("value", part.get("text")):
            case "text", str(text):
                content.append({"type": "text", "text": text})
            case "image_url" | "video_url" | "audio_url" as kind, str(url):
                content.append({"type": kind, kind: {"url": url}})
            case "reasoning", str(text):
                message["reasoning"] = message.get("reasoning", "") + text
            case "tool_call", value if isinstance(asked := unquoted(value), dict):
                arguments = json.dumps(unquoted(asked.get("arguments", {})), ensure_ascii=False)
                function = {"name": asked.get("name"), "arguments": arguments}
                call = {"id": f"call-{number}-{index}", "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case _:
                raise ValueError(f"a part is no text, call or file: {part!r:.80}. Mend it")
    is_text = all("text" in part for part in content)
    return message | {"content": "".join(part["text"] for part in content) if is_text else content}


def foreign_route(name: str, turns: Any, fields: Object) -> str | None:
    """The route that a request was written for, if a chat request cannot take it as it is."""
    items = objects(turns)
    parts = [part for item in items for part in objects(item.get("content"))]
    types = {str(each.get("type")) for each in items + parts if "value" not in _named(each)}
    if types.intersection(_RESPONSES_TYPES):
        return RESPONSES
    tools, choice = objects(fields.get("tools")), fields.get("tool_choice")
    is_chosen = isinstance(choice, dict) and not choice.keys() & {"function", "allowed_tools"}
    # The provider's own, such as a web search.
    has_built_in = any(tool.get("type") not in ("function", None) for tool in tools)
    if name == "input":
        wanted = text.get("format") if isinstance(text := fields.get("text"), dict) else None
        shaped = wanted not in (None, {"type": "text"}) or isinstance(fields.get("reasoning"), dict)
        if shaped or is_chosen or has_built_in or fields.get("previous_response_id"):
            return RESPONSES
    if not items or any(each.get("role") not in ("user", "assistant") for each in items):
        return None  # Anthropic has no others.
    is_anthropic = (
        objects(fields.get("system"))
        or is_chosen
        or any("input_schema" in tool or _DATED.search(str(tool.get("type"))) for tool in tools)
        or types.intersection(_ANTHROPIC_TYPES)
        or any(isinstance(part.get("source"), dict) for part in parts)
    )
    return MESSAGES if is_anthropic else None
