"""Turns one record of a prompt file into a prompt. Faults are raised as ValueError."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from draftgate.capture.records import MESSAGES
from draftgate.prompts.settings import read_settings
from draftgate.prompts.turns import conversation, foreign_route
from draftgate.prompts.values import TOO_DEEP, field_name, is_too_deep, unquoted

PROMPT_FIELDS = (
    *("messages", "prompt", "question", "text"),
    *("conversations", "conversation", "instruction", "problem", "query", "turns", "input"),
    *("conversation_a", "conversation_input", "question_content", "change_request"),
)
"""In order of preference, where a record has several."""

_CONVERSATIONS = ("messages", *(name for name in PROMPT_FIELDS if name.startswith("conversation")))
_TURNS = {"turns": re.compile(r'\[["{[]'), "question": re.compile(r'\[\[\{"role"')}
_SYNONYMS = {
    **{f"{name}s": name for name in ("prompt", "question", "text")},
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    "system_prompt": "system",
    "instructions": "system",
    "stop_sequences": "stop",
}
_WRAPPERS = (
    *("body", "request", "row", "extra_body", "sampling_params"),
    *("proxy_server_request", "model_parameters", "optional_params", "model_input"),
)
# The second half of a prompt that is in two fields.
_SUBJECTS = {"instruction": ("input", "context"), "change_request": ("code",)}
_NO_TEXT = re.compile(
    r"embed|rerank|moderat|image|audio|video|speech|transcri|translat|pooling|classif|score"
    r"|tokenize|count_tokens|ocr|search|file|batch"
)
_REDACTED = "redacted-by-litellm"
_TRUNCATED = "litellm_truncated"
_ANSWERS = ("output", "response", "answer", "completion", "solution")
_TEMPLATE = re.compile(r"###|<\|\w+\|>|\[/?INST\]|<(s|bos|start_of_turn)>|\n(Assistant|Answer):")
_EMPTY = "empty"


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


@dataclass(frozen=True, slots=True)
class Foreign:
    """A Responses or Anthropic request, which vLLM has yet to give its chat form."""

    place: str
    route: str
    body: dict[str, Any]
    settings: dict[str, Any]


class Skipped(Exception):
    """A record that asks the model nothing. Its argument says why."""


def holds_prompt(written: str) -> bool:
    name = field_name(written)
    return _SYNONYMS.get(name, name) in PROMPT_FIELDS


def to_prompt(place: str, record: Any) -> Prompt | None:
    """None for a record that asks nothing, or that only `load_prompts` can convert."""
    try:
        found, _ = read_record(place, record)
    except Skipped:
        return None
    return found if isinstance(found, Prompt) else None


def read_record(place: str, record: Any) -> tuple[Prompt | Foreign, str]:
    """With the field that it came from, if any."""
    if record is None or isinstance(record, str):
        if not (record and record.strip()):
            raise Skipped(_EMPTY)
        return Prompt(place, record), ""
    if not isinstance(record, list | dict):
        raise ValueError(f"expected text or an object, found {record!r}")
    if is_too_deep(record):
        raise ValueError(TOO_DEEP)
    fields = _fields({"messages": record} if isinstance(record, list) else record)
    route = _route(fields)
    name = _prompt_field(fields)
    value = _value(name, fields[name])
    if "call_type" in fields and _TRUNCATED in str(value):
        raise Skipped("that LiteLLM cut short")
    if foreign := foreign_route(name, value, fields):
        return _foreign(place, foreign, value, fields), name
    content = _content(name, value, fields)
    last = content[-1].get("content") if content and isinstance(content, list) else content
    if not content or last == _REDACTED:
        raise Skipped("redacted" if content else _EMPTY)
    if "text_completion" in route and len(content) == 1 and isinstance(last, str):
        content = last
    raw = isinstance(content, str) and route.endswith(("/v1/completions", "text_completion"))
    if isinstance(system := fields.get("system"), str) and system.strip() and not raw:
        content = [{"role": "system", "content": system}, *as_messages(content)]
    return Prompt(place, content, read_settings(fields), raw), name


def as_messages(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = field_name(key)
        # `params` is a wrapper in Anthropic's batches alone.
        is_wrapper = name in _WRAPPERS or (name == "params" and "custom_id" in record)
        if is_wrapper and isinstance(inner := unquoted(value), dict):
            fields |= {name: True} | _fields(inner)
        elif not fields.get(name := _SYNONYMS.get(name, name)):
            fields[name] = value
    return fields


def _route(fields: dict[str, Any]) -> str:
    """A batch row's URL, or the kind of call that LiteLLM logged."""
    route = str(fields.get("call_type") or fields.get("url") or "")
    is_request = "call_type" in fields or fields.get("body") is True
    if is_request and _NO_TEXT.search(urlsplit(route).path):
        raise Skipped(f"for {route:.60}, which generates no text")
    return route


def _prompt_field(fields: dict[str, Any]) -> str:
    # In the Responses API, `text` is the output's format.
    formats = isinstance(fields.get("text"), dict) and "input" in fields
    present = [
        name for name in PROMPT_FIELDS if name in fields and not (formats and name == "text")
    ]
    if not present and "call_type" not in fields:
        raise ValueError(
            f"found no {', '.join(PROMPT_FIELDS[:4])} among the fields "
            f"({', '.join(fields) or 'none'}). Rename the one that holds the prompt"
        )
    if not (filled := [name for name in present if fields[name] and fields[name] != "{}"]):
        raise Skipped(_EMPTY)
    if filled[0] == "text" and len(filled) > 1 and _is_rendering(fields, fields[filled[1]]):
        return filled[1]
    return filled[0]


def _value(name: str, written: Any) -> Any:
    """A table's cell holds turns as JSON. Any other text that looks like JSON is the prompt."""
    if name in _CONVERSATIONS:
        return unquoted(written)
    if name in _TURNS and isinstance(written, str) and _TURNS[name].match(written):
        return unquoted(written)
    return written


def _is_rendering(fields: dict[str, Any], source: Any) -> bool:
    """A training set's `text` is the question and the answer, put into a template."""
    text, source = fields["text"], unquoted(source)
    said = [source, *(fields.get(name) for name in _ANSWERS)]
    if isinstance(source, list):
        said = [t.get("content") or t.get("value") for t in source if isinstance(t, dict)]
    question, *answers = [each.strip() if isinstance(each, str) else "" for each in said or [""]]
    if not (isinstance(text, str) and question and question in text):
        return False
    rest = text.replace(question, "", 1)
    return any(answer and answer in rest for answer in answers) or bool(_TEMPLATE.search(rest))


def _foreign(place: str, route: str, turns: Any, fields: dict[str, Any]) -> Foreign:
    if route == MESSAGES:
        body = {"model": "m", "max_tokens": 1, "messages": turns, "system": fields.get("system")}
        own: tuple[str, ...] = ("output_config",)
    else:
        body = {"input": turns, "instructions": fields.get("system")}
        own = ("text", "reasoning", "previous_response_id")
    body |= {key: fields.get(key) for key in ("tools", "tool_choice", *own)}
    settings = read_settings({k: v for k, v in fields.items() if k not in ("tools", "tool_choice")})
    return Foreign(place, route, {key: value for key, value in body.items() if value}, settings)


def _content(name: str, value: Any, fields: dict[str, Any]) -> str | list[dict[str, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], list):
        value = value[0]  # Later turns would need the answers to the earlier ones.
    if isinstance(value, list) and name in _CONVERSATIONS:
        value = list(map(unquoted, value))
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        if not (name == "turns" and value and value[0].keys() <= {"content"}):
            return conversation(value)
        value = value[0].get("content")
    elif isinstance(value, list) and isinstance(value[0], str):
        if name != "turns" and len(value) > 1:
            raise ValueError(f"`{name}` holds {len(value)} texts. Give each a record of its own")
        value = value[0]
    if not isinstance(value, str):
        raise ValueError(f"`{name}` must be text or a list of messages, not {value!r:.60}")
    if name == "question" and isinstance(choices := unquoted(fields.get("choices")), dict):
        return " ".join([value, *(f"{key}.{text}" for key, text in choices.items())])  # MMVU
    if name == "input" and isinstance(events := fields.get("events"), str):
        return f"{events}\n\n{value}"  # Zeta
    for subject in _SUBJECTS.get(name, ()):
        if fields.get(subject):
            return f"{value}\n\n{fields[subject]}"
    return value if value.strip() else ""
