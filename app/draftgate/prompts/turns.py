"""A recorded conversation, as the messages that await the model's answer."""

import re
from typing import Any

from draftgate.capture.records import MESSAGES, RESPONSES
from draftgate.prompts.values import field_name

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


def conversation(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages = []
    for turn in turns:
        message = {field_name(key): value for key, value in turn.items() if value is not None}
        role = message.pop("from", None) or message.get("role")
        if not (known := _ROLES.get(field_name(str(role).lower()))):
            raise ValueError(f"a message's role is {role!r:.60}: give system, user or assistant")
        if "value" in message:
            message = {"content": message["value"]}
        if "content" not in message and known != "assistant":
            raise ValueError(f"a {known} message has no `content` (ShareGPT's `value`). Add it")
        messages.append({**message, "role": known})
    # The recorded answer is the model's to write. Templates also refuse an answer that comes first.
    while messages and messages[-1]["role"] in ("assistant", "system"):
        messages.pop()
    while messages and messages[0]["role"] == "assistant":
        del messages[0]
    return messages


def foreign_route(name: str, turns: Any, fields: dict[str, Any]) -> str | None:
    """The route that a request was written for, if a chat request cannot take it as it is."""
    items = _objects(turns)
    parts = [part for item in items for part in _objects(item.get("content"))]
    if any(each.get("type") in _RESPONSES_TYPES for each in (*items, *parts)):
        return RESPONSES
    tools, choice = _objects(fields.get("tools")), fields.get("tool_choice")
    is_chosen = isinstance(choice, dict) and not choice.keys() & {"function", "allowed_tools"}
    # The provider's own, such as a web search.
    has_built_in = any(tool.get("type") not in ("function", None) for tool in tools)
    if name == "input":
        wanted = text.get("format") if isinstance(text := fields.get("text"), dict) else None
        shaped = wanted not in (None, {"type": "text"}) or isinstance(fields.get("reasoning"), dict)
        stored = fields.get("previous_response_id")
        return RESPONSES if shaped or is_chosen or has_built_in or stored else None
    if any(each.get("role") not in ("user", "assistant") for each in items):
        return None  # Anthropic has no others.
    is_anthropic = (
        _objects(fields.get("system"))
        or is_chosen
        or any("input_schema" in tool or _DATED.search(str(tool.get("type"))) for tool in tools)
        or any(part.get("type") in _ANTHROPIC_TYPES for part in parts)
        or any(isinstance(part.get("source"), dict) for part in parts)
    )
    return MESSAGES if is_anthropic and items else None


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
