"""Turns one record of a prompt file into a prompt. Faults are raised as ValueError."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from draftgate.capture.records import MESSAGES
from draftgate.prompts.settings import take_settings
from draftgate.prompts.turns import conversation, earlier_turns, foreign_route, is_tool
from draftgate.prompts.values import Object, field_name, is_chat, objects, shallow, unquoted

PROMPT_FIELDS = (
    *("messages", "prompt", "question", "text"),
    *("conversations", "conversation", "instruction", "problem", "query", "turns", "input"),
    *("conversation_a", "conversation_input", "question_content", "change_request"),
)
"""In order of preference, where a record has several."""

_TURNS = {"turns": re.compile(r'\[["{[]'), "question": re.compile(r'\[\[\{"role"')}
_SYNONYMS = {
    **{f"{name}s": name for name in ("prompt", "question", "text")},
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("system_prompt", "instructions"), "system"),
    **dict.fromkeys(("request_path", "target_url"), "url"),
    "provided_model_name": "model",
    "stop_sequences": "stop",
}
_WRAPPERS = (
    *("body", "request", "request_body", "row", "extra_body", "sampling_params"),
    *("proxy_server_request", "model_parameters", "optional_params", "model_input"),
)
# The second half of a prompt that is in two fields.
_SUBJECTS = {"instruction": ("input", "context"), "change_request": ("code",)}
# These mark a log's row, which may be of anything that an application did.
_OF_A_TRACE = {"trace_id", "bookmarked"}
_OF_A_LOG = {"call_type", "request_body", *_OF_A_TRACE}
_STEP = re.compile(r"SPAN|EVENT|AGENT|TOOL|CHAIN|RETRIEVER|EVALUATOR|EMBEDDING|GUARDRAIL")
_NO_TEXT = re.compile(
    r"(embed|rerank|moderat|image|audio|video|speech|transcri|translat|pooling|classif|score"
    r"|tokenize|count_tokens|ocr|search|file|batch)(?!.*completions)"
)
_ANSWERS = ("output", "response", "answer", "completion", "solution")
_TEMPLATE = re.compile(r"###|<\|\w+\|>|\[/?INST\]|<(s|bos|start_of_turn)>|\n(Assistant|Answer):")


@dataclass(frozen=True, slots=True)
class Prompt:
    place: str
    """Where the file has it, for messages."""
    content: str | list[Object]
    """Text, or a conversation that awaits the assistant's answer."""
    settings: Object = field(default_factory=dict)
    """Request fields: sampling, stop strings, tools."""
    raw: bool = False
    """Whether the text is to be continued as it is, with no chat template."""


@dataclass(frozen=True, slots=True)
class Foreign:
    """A Responses or Anthropic request, which vLLM has yet to give its chat form."""

    place: str
    route: str
    body: Object
    settings: Object


class Skipped(Exception):
    """A record that asks the model nothing. Its argument says why."""


def holds_prompt(written: str) -> bool:
    name = field_name(written)
    return _SYNONYMS.get(name, name) in (*PROMPT_FIELDS, "request_body", "chosen_messages")


def as_messages(content: str | list[Object]) -> list[Object]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def read_record(place: str, record: Any) -> tuple[Prompt | Foreign, str, Object]:
    """With the field that it came from, and the fields that are not sent."""
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "text": record}
    fields = _with_chat(_fields(shallow(record)))
    route = _route(fields)
    name = _prompt_field(fields)
    value = _value(name, fields.pop(name))
    is_broken = isinstance(unquoted(value), str) and value.startswith(('[{"', '{"messages"'))
    if fields.keys() & _OF_A_LOG and (is_broken or "litellm_truncated" in str(value)):
        raise Skipped("that the log cut short")
    if foreign := foreign_route(name, value, fields):
        return _foreign(place, foreign, value, fields), name, fields
    content = _content(name, value, fields)
    last = content[-1].get("content") if content and isinstance(content, list) else content
    if not content or last == "redacted-by-litellm":
        raise Skipped("redacted" if content else "empty")
    if "text_completion" in route and len(content) == 1 and isinstance(last, str):
        content = last
    raw = isinstance(content, str) and route.endswith(("/v1/completions", "text_completion"))
    if not raw and isinstance(system := fields.get("system"), str) and system.strip():
        content = [{"role": "system", "content": fields.pop("system")}, *as_messages(content)]
    return Prompt(place, content, take_settings(fields), raw), name, fields


def _fields(record: Object) -> Object:
    """By their plain names. A wrapper is left empty, with its fields beside it."""
    fields: Object = {}
    for key, value in record.items():
        name = _SYNONYMS.get(field_name(key), field_name(key))
        # `params` is a wrapper in Anthropic's batches alone.
        is_wrapper = name in _WRAPPERS or (name == "params" and "custom_id" in record)
        is_no_limit = name == "max_tokens" and str(value).lower() in ("inf", "infinity")
        if is_wrapper and isinstance(inner := unquoted(value), dict):
            fields |= {name: {}} | _fields(inner)
        elif not (fields.get(name) or is_no_limit):
            fields[name] = value
    return fields


def _with_chat(fields: Object) -> Object:
    """Where no field is plainly the prompt, it is the first chat, however deep or quoted."""
    if any(name in fields for name in PROMPT_FIELDS if name != "input"):
        return fields
    kind, is_traced = str(fields.get("type")).strip('"'), fields.keys() & _OF_A_TRACE
    if _STEP.fullmatch(kind.upper() if is_traced else kind):
        raise Skipped(f"of type {kind.upper()}, which asks no model for text")
    for name in ["input"] if "input" in fields else fields:
        written = unquoted(fields[name], ("[", "{", '"', "null")) if is_traced else fields[name]
        if is_chat(value := unquoted(written)):
            return fields | {name: None} | {name if name == "input" else "messages": value}
        inner = _with_chat(_fields(value)) if isinstance(value, dict) else {}
        if is_chat(inner.get("messages")) or (name == "input" and isinstance(written, dict)):
            return {key: fields[key] for key in fields if key != name} | inner
        if name == "input":
            return fields | {name: written}
    return fields


def _route(fields: Object) -> str:
    """A batch row's URL, or the kind of call that a log names."""
    route = str(fields.get("call_type") or fields.get("url") or "")
    is_request = "call_type" in fields or {} in (fields.get("body"), fields.get("request_body"))
    if is_request and _NO_TEXT.search(urlsplit(route).path):
        raise Skipped(f"for {route:.60}, which generates no text")
    if fields.keys() & _OF_A_LOG and "embed" in str(model := fields.get("model")):
        raise Skipped(f"for {model!s:.60}, which generates no text")
    return route


def _prompt_field(fields: Object) -> str:
    present = [name for name in PROMPT_FIELDS if name in fields]
    if isinstance(fields.get("text"), dict) and "input" in fields:
        present.remove("text")  # In the Responses API, it is the output's format.
    if not (present or fields.keys() & _OF_A_LOG):
        wanted, found = ", ".join(PROMPT_FIELDS[:4]), ", ".join(fields) or "none"
        raise ValueError(f"found no {wanted} among the fields ({found}). Rename the prompt's field")
    # LiteLLM writes {} for nothing, and a database's CSV \N.
    if not (filled := [name for name in present if (fields[name] or "{}") not in ("{}", "\\N")]):
        raise Skipped("empty" if present else "logged with no messages or prompt")
    if filled[0] == "text" and len(filled) > 1 and _is_rendering(fields, fields[filled[1]]):
        return filled[1]
    return filled[0]


def _is_rendering(fields: Object, source: Any) -> bool:
    """A training set's `text` is the question and the answer, put into a template."""
    text, said = fields["text"], [source, *map(fields.get, _ANSWERS)]
    if turns := objects(unquoted(source)):
        said = [turn.get("content") or turn.get("value") for turn in turns]
    question, *answers = [each.strip() if isinstance(each, str) else "" for each in said]
    if not (isinstance(text, str) and question and question in text):
        return False
    rest = text.replace(question, "", 1)
    return any(answer and answer in rest for answer in answers) or bool(_TEMPLATE.search(rest))


def _value(name: str, written: Any) -> Any:
    """A table's cell holds turns as JSON. Any other text that looks like JSON is the prompt."""
    if name.startswith(("messages", "conversation")):
        turns = unquoted(written)
        return list(map(unquoted, turns)) if isinstance(turns, list) else turns
    if name in _TURNS and isinstance(written, str) and _TURNS[name].match(written):
        return unquoted(written)
    return written


def _foreign(place: str, route: str, turns: Any, fields: Object) -> Foreign:
    system = fields.pop("system", None)
    if route == MESSAGES:
        body = {"model": "m", "max_tokens": 1, "messages": turns, "system": system}
        own = ["output_config"]
    else:
        body = {"input": turns, "instructions": system}
        own = ["text", "reasoning", "previous_response_id"]
    body |= {key: fields.pop(key, None) for key in ("tools", "tool_choice", *own)}
    return Foreign(place, route, {k: v for k, v in body.items() if v}, take_settings(fields))


def _content(name: str, value: Any, fields: Object) -> str | list[Object]:
    if isinstance(value, list) and value and isinstance(value[0], list):
        value = value[0]  # Later turns would need the answers to the earlier ones.
    if objects(value) != value:
        text = _text(name, value, fields)
    elif name == "turns" and value and value[0].keys() <= {"content"}:
        text = _text(name, value[0].get("content"), fields)
    else:
        if tools := [turn["content"] for turn in value if is_tool(turn)]:
            fields["tools"] = tools
        return conversation([turn for turn in value if not is_tool(turn)])
    if text and (turns := earlier_turns(unquoted(fields.get("history")))):
        del fields["history"]
        return conversation([*turns, *as_messages(text)])
    return text


def _text(name: str, value: Any, fields: Object) -> str:
    if isinstance(value, list) and isinstance(value[0], str):
        if name != "turns" and len(value) > 1:
            raise ValueError(f"`{name}` holds {len(value)} texts. Give each a record of its own")
        value = value[0]
    if not isinstance(value, str):
        raise ValueError(f"`{name}` must be text or a list of messages, not {value!r:.60}")
    if name == "question" and isinstance(choices := unquoted(fields.get("choices")), dict):
        del fields["choices"]
        return " ".join([value, *(f"{key}.{text}" for key, text in choices.items())])  # MMVU
    if name == "input" and isinstance(fields.get("events"), str):
        return f"{fields.pop('events')}\n\n{value}"  # Zeta
    if subject := next(filter(fields.get, _SUBJECTS.get(name, ())), None):
        return f"{value}\n\n{fields.pop(subject)}"
    return value if value.strip() else ""
