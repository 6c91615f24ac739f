"""Turns one record of a prompt file into a prompt. Faults are raised as ValueError."""

import json
import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

PROMPT_FIELDS = (
    *("messages", "prompt", "question", "text"),
    *("conversations", "conversation", "instruction", "problem", "query", "turns", "input"),
)
"""In order of preference, where a record has several."""

_SYNONYMS = {
    **{f"{name}s": name for name in ("prompt", "question", "text")},
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    "system_prompt": "system",
    "instructions": "system",
}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    "human": "user",
    "function_call": "assistant",
    "observation": "tool",
}
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "temperature": (float, 0, math.inf),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, math.inf),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0, math.inf),
    "seed": (int, -math.inf, math.inf),
}
_NEVER_ZERO = ("top_p", "repetition_penalty")
_PASSED_ON = frozenset(
    {"stop", "response_format", "structured_outputs", "tools", "tool_choice", "ignore_eos"}
    | {"logit_bias", "chat_template_kwargs", "reasoning_effort"}
)
_WRAPPERS = ("body", "request", "row", "extra_body", "sampling_params")
_EMPTY = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"})
# Above the most that `max_json_depth` can allow, and below what Python can write back.
MAX_DEPTH = 512
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Mend or remove it"


@dataclass(frozen=True, slots=True)
class Prompt:
    place: str
    """Where the file has it, for messages."""
    content: str | list[dict[str, Any]]
    """Text, or a conversation that awaits the assistant's answer."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Request fields: sampling, stop strings, tools."""
    raw: bool = False
    """Whether the text is to be continued as it is, with no chat template."""


@lru_cache(maxsize=4096)
def field_name(written: str) -> str:
    """`Max Tokens`, `max-tokens` and `maxTokens` are all `max_tokens`."""
    written = unicodedata.normalize("NFKC", written)
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", written))
    return "_".join(words).lower()


def holds_prompt(written: str) -> bool:
    name = field_name(written)
    return _SYNONYMS.get(name, name) in PROMPT_FIELDS


def to_prompt(place: str, record: Any) -> Prompt | None:
    """None for a record that asks nothing."""
    if record is None or isinstance(record, str):
        return Prompt(place, record) if record and record.strip() else None
    if not isinstance(record, list | dict):
        raise ValueError(f"expected text or an object, found {record!r}")
    if is_too_deep(record):
        raise ValueError(_TOO_DEEP)
    fields = _fields({"messages": record} if isinstance(record, list) else record)
    if isinstance(fields.get("text"), dict) and "input" in fields:
        del fields["text"]  # The Responses API's output format.
    present = [name for name in PROMPT_FIELDS if name in fields]
    if not present:
        raise ValueError(
            f"found no {', '.join(PROMPT_FIELDS[:4])} among the fields "
            f"({', '.join(fields) or 'none'}). Rename the one that holds the prompt"
        )
    name = next((name for name in present if fields[name]), None)
    if name is None or not (content := _content(name, fields)):
        return None
    raw = isinstance(content, str) and str(fields.get("url")).endswith("/v1/completions")
    if isinstance(system := fields.get("system"), str) and system.strip() and not raw:
        content = [{"role": "system", "content": system}, *as_messages(content)]
    return Prompt(place, content, _settings(fields), raw)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [item for item in level if isinstance(item, (dict, list))]):
            return False
        level = [
            item for each in nested for item in (each.values() if isinstance(each, dict) else each)
        ]
    return True


def as_messages(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = field_name(key)
        if name in _WRAPPERS and isinstance(value, dict):
            fields |= _fields(value)
        elif not fields.get(name := _SYNONYMS.get(name, name)):
            fields[name] = value
    return fields


def _content(name: str, fields: dict[str, Any]) -> str | list[dict[str, Any]]:
    value = fields[name]
    if name in ("messages", "conversations", "conversation"):
        value = _unquoted(value)
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        return _conversation(value)
    if isinstance(value, list) and isinstance(value[0], str):
        if name != "turns" and len(value) > 1:
            raise ValueError(f"`{name}` holds {len(value)} texts. Give each a record of its own")
        value = value[0]  # Later turns would need the answers to the earlier ones.
    if not isinstance(value, str):
        raise ValueError(f"`{name}` must be text or a list of messages, not {value!r:.60}")
    if name == "instruction" and (subject := fields.get("input") or fields.get("context")):
        return f"{value}\n\n{subject}"
    return value if value.strip() else ""


def _conversation(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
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


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    for name, value in fields.items():
        if name in _NUMBERS:
            if str(value).strip().lower() not in _EMPTY:
                settings[name] = _number(name, value)
                if name in _NEVER_ZERO and not settings[name]:
                    raise ValueError(f"{name} is 0, which vLLM refuses: give a number above 0")
        elif name in _PASSED_ON and value not in (None, "", [], {}):
            # A table's blank. "none" is a real choice of tool, and a stop string may be a dash.
            if str(value).strip().lower() in ("na", "n/a", "#n/a", "nan", "null"):
                continue
            settings[name] = _unquoted(value)
    return settings


def _unquoted(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    try:
        parsed = json.loads(value)
    except ValueError:
        return value
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if is_too_deep(parsed):
        raise ValueError(_TOO_DEEP)
    return parsed


def _number(name: str, value: Any) -> float:
    kind, low, high = _NUMBERS[name]
    written = "".join(unicodedata.normalize("NFKC", str(value)).split())
    written = written.replace("\u2212", "-").lstrip("'")
    # No count has three decimals, so there the mark groups thousands.
    if kind is int and re.fullmatch(r"[1-9]\d{0,2}([,.']\d{3})+", written):
        written = re.sub(r"\D", "", written)
    with suppress(ValueError, OverflowError):
        number = int(written) if written.isdigit() else float(written.replace(",", "."))
        if low <= number <= high and math.isfinite(number) and kind(number) == number:
            return int(number) if kind is int else float(number)
    limits = f" from {low:g}" * (low > -math.inf) + f" to {high:g}" * (high < math.inf)
    raise ValueError(f"{name} is {value!r:.60}: give a {'whole ' * (kind is int)}number{limits}")
