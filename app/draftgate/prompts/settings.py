"""A record's sampling settings, answer length and tools, as a chat request takes them."""

import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

from draftgate.prompts.values import unquoted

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
_EMPTY = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"})
# What a benchmark asks for, where the record sets no limit of its own.
_ANSWER_LENGTHS = ("output_tokens", "output_len", "output_length", "expected_output_len")
_OF_A_FUNCTION = frozenset({"function", "parameters", "description"})
# Tool-calling benchmarks write the types of Python and Java.
_JSON_TYPES = {
    **dict.fromkeys(("dict", "hashmap", "hashtable"), "object"),
    **dict.fromkeys(("list", "tuple", "array", "arraylist"), "array"),
    **dict.fromkeys(("any", "str", "string", "char"), "string"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
}


def read_settings(fields: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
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
            settings[name] = unquoted(value)
    if "max_tokens" not in settings and (length := _answer_length(fields)):
        settings["max_tokens"] = length
    if tools := _tools(settings.get("tools"), fields.get("function") or fields.get("functions")):
        settings["tools"] = tools
    return settings


def _answer_length(fields: dict[str, Any]) -> float | None:
    # LiteLLM logs how long the answer was.
    for name in (
        (*_ANSWER_LENGTHS, "completion_tokens") if "call_type" in fields else _ANSWER_LENGTHS
    ):
        if name in fields:
            with suppress(ValueError):
                return _number("max_tokens", fields[name])
    return None


def _tools(tools: Any, functions: Any) -> list[Any] | None:
    given = tools or unquoted(functions)
    given = [given] if isinstance(given, dict) else given
    if not isinstance(given, list):
        return None
    given = list(map(unquoted, given))
    # A column named `function` may hold anything.
    if tools or all(isinstance(t, dict) and t.keys() & _OF_A_FUNCTION for t in given):
        return list(map(_tool, given))
    return None


def _tool(tool: Any) -> Any:
    """A bare function, as the benchmarks and the Responses API write one, gets its wrapper."""
    if not isinstance(tool, dict) or "name" not in tool or "function" in tool:
        return tool
    function = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
    if isinstance(parameters := unquoted(tool.get("parameters", tool.get("input_schema"))), dict):
        if not isinstance(parameters.get("type"), str) and "properties" not in parameters:
            parameters = {"type": "object", "properties": parameters}
        function["parameters"] = _json_schema(parameters)
    return {"type": "function", "function": function}


def _json_schema(schema: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    found = dict(schema)
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            found[key] = _JSON_TYPES.get(re.split(r"[\[,]", value)[0].lower(), value)
        elif isinstance(value, dict) and key != "default" and depth < 64:
            found[key] = _json_schema(value, depth + 1)
    return found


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
