"""A line of captured traffic, a stored format: an OpenAI batch request, with our keys in front."""

import json
import re
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

VERSION_KEY, VERSION = "draftgate_capture", 2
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
_URL = re.compile(r"^(\s*https?://)(?:[^/?#]*@)?([^?#]*).*", re.IGNORECASE | re.DOTALL)
# In any text, such as a link that a user has pasted or that a tool has returned.
_QUERY = re.compile(rb"""(https?://[^\s"'\\?]{1,1000}+)\?[^\s"'\\<>)]*+""", re.IGNORECASE)
_SIGNED = re.compile(rb"(sig|signature|token|credential|key)=", re.IGNORECASE)
# The keys stand in this order, so that a line that a kill has cut off can be told too.
_HEAD = re.compile(
    rb'\s*(?:\xef\xbb\xbf)?\{\s*"draftgate_capture":\s*\d+,\s*"time":\s*"([^"]+)",'
    rb'\s*"tenant":\s*(?:"([^"]*)"|null),\s*"user":\s*(?:"([^"]*)"|null)'
)


class Unstored(Exception):
    """The request says `store: false`."""


class Owner(NamedTuple):
    tenant: str | None
    user: str | None
    """A keyed hash."""


class Head(NamedTuple):
    time: float
    owner: Owner


class Sample(NamedTuple):
    route: str
    adapter: str | None
    tenant: str
    time: float
    body: bytes


def head_of(line: bytes) -> Head | None:
    """None for a line in format 1, which has no time and no owner."""
    if not (found := _HEAD.match(line)):
        return None
    try:
        owner = Owner(*(each.decode() if each else None for each in found.groups()[1:]))
        return Head(datetime.fromisoformat(found[1].decode()).timestamp(), owner)
    except ValueError:
        return None


def to_line(
    served_model: str, sample: Sample, hash_user: Callable[[str], str], *, keep_unstored: bool
) -> bytes | None:
    """None for a request that is no text. Raises `Unstored` for one that asks not to be kept."""
    request, route = json.loads(sample.body), sample.route
    if request.get("store") not in (None, True) and not keep_unstored:
        raise Unstored
    body = {key: value for key, value in request.items() if key in _KEPT}
    if route != COMPLETIONS:
        body.pop("prompt", None)  # The Responses API's stored template, with its variables.
    for message in (*_objects(body.get("messages")), *_objects(body.get("input"))):
        if message.get("role") == "user":
            message.pop("name", None)
        _drop_credentials(message)
    for tool in _objects(body.get("tools")):
        for key in _TOOL_SECRETS:
            tool.pop(key, None)
    if blocks := _objects(body.get("system")):
        body["system"] = [b for b in blocks if not str(b.get("text")).startswith(_BILLING)]
    record = {
        VERSION_KEY: VERSION,
        "time": datetime.fromtimestamp(sample.time, UTC).isoformat(timespec="seconds"),
        "tenant": sample.tenant or None,
        "user": hash_user(user) if (user := _user(request)) else None,
        "served_model": served_model,
        "adapter": sample.adapter,
        "custom_id": secrets.token_hex(8),
        "method": "POST",
        "url": route,
    }
    try:
        line = msgspec.json.encode({**record, "body": body})
    except ValueError:
        return None  # Half a surrogate pair is no text.
    return (
        _QUERY.sub(lambda url: url[1] if _SIGNED.search(url[0], len(url[1])) else url[0], line)
        + b"\n"
    )


def _user(request: dict[str, Any]) -> str | None:
    """OpenAI's field, its successor, or Anthropic's."""
    metadata = request.get("metadata")
    anthropic = metadata.get("user_id") if isinstance(metadata, dict) else None
    given = (request.get("user"), request.get("safety_identifier"), anthropic)
    return next((str(each) for each in given if each not in (None, "")), None)


def _drop_credentials(message: dict[str, Any]) -> None:
    """The URL of an image or a file may have `user:password@`, and a query that signs it."""
    parts = [message]
    for part in parts:
        for key, value in part.items():
            if isinstance(value, str) and key.endswith("url"):
                part[key] = _URL.sub(r"\1\2", value)
            parts += [value] if isinstance(value, dict) else _objects(value)


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
