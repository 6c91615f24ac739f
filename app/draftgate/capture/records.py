"""A line of captured traffic, a stored format: an OpenAI batch request, with our keys in front."""

import json
import re
import secrets
from typing import Any

import msgspec

VERSION_KEY, VERSION = "draftgate_capture", 1
CHAT, COMPLETIONS, RESPONSES, MESSAGES = ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
SETTINGS = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words"),
    *("stop", "stop_token_ids", "ignore_eos", "response_format", "structured_outputs"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "thinking_token_budget"),
    *("chat_template_kwargs", "documents", "add_generation_prompt", "continue_final_message"),
    "add_special_tokens",
)
"""What shapes the answer to a chat or a completion, besides its prompt."""
# A list of what is kept, so that a field that a later API adds to identify someone is not.
_KEPT = frozenset(
    {*SETTINGS, "model", "messages", "prompt", "max_completion_tokens"}
    | {"input", "instructions", "max_output_tokens", "text", "reasoning", "previous_response_id"}
    | {"system", "stop_sequences", "thinking", "output_config"}
)
_TOOL_SECRETS = ("headers", "authorization", "server_url", "user_location")
# Claude Code puts a fingerprint of its client there, and vLLM leaves it out of the prompt.
_BILLING = "x-anthropic-billing-header"
_LOGIN = re.compile(r"^(https?://)[^/?#]*@", re.IGNORECASE)


def to_line(served_model: str, adapter: str | None, route: str, raw: bytes) -> bytes | None:
    """None for a request that asks not to be stored."""
    request = json.loads(raw)
    if request.get("store") not in (None, True):
        return None
    body = {key: value for key, value in request.items() if key in _KEPT}
    if route != COMPLETIONS:
        body.pop("prompt", None)  # The Responses API's stored template, with its variables.
    for message in (*_objects(body.get("messages")), *_objects(body.get("input"))):
        if message.get("role") == "user":
            message.pop("name", None)
        _drop_logins(message)
    for tool in _objects(body.get("tools")):
        for key in _TOOL_SECRETS:
            tool.pop(key, None)
    if blocks := _objects(body.get("system")):
        body["system"] = [b for b in blocks if not str(b.get("text")).startswith(_BILLING)]
    ours = {VERSION_KEY: VERSION, "served_model": served_model, "adapter": adapter}
    record = {**ours, "custom_id": secrets.token_hex(8), "method": "POST", "url": route}
    try:
        return msgspec.json.encode({**record, "body": body}) + b"\n"
    except ValueError:
        return None  # Half a surrogate pair is no text.


def _drop_logins(message: dict[str, Any]) -> None:
    """The URL of an image or a file may begin with `user:password@`."""
    parts = [message]
    for part in parts:
        for key, value in part.items():
            if isinstance(value, str) and key.endswith("url"):
                part[key] = _LOGIN.sub(r"\1", value)
            parts += [value] if isinstance(value, dict) else _objects(value)


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
