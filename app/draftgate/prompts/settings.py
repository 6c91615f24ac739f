"""A record's sampling settings, answer length and tools, as a chat request takes them."""

import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

from draftgate.prompts.values import Object, objects, unquoted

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
_PASSED_ON = (
    *("stop", "response_format", "structured_outputs", "tools", "tool_choice", "ignore_eos"),
    *("logit_bias", "chat_template_kwargs", "reasoning_effort"),
)
_BLANKS = ("na", "n/a", "#n/a", "nan", "null")
# "none" is a real choice of tool, and a stop string may be a dash.
_NO_NUMBER = (*_BLANKS, "", "-", "none", "\\n")
# What a benchmark asks for, where the record sets no limit of its own.
_LENGTHS = ("output_tokens", "output_len", "output_length", "expected_output_len")
_OF_A_FUNCTION = {"function", "parameters", "description"}
# Tool-calling benchmarks write the types of Python and Java.
_JSON_TYPES = {
    **dict.fromkeys(("dict", "hashmap", "hashtable"), "object"),
    **dict.fromkeys(("list", "tuple", "array", "arraylist"), "array"),
    **dict.fromkeys(("any", "str", "string", "char"), "string"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
}


def take_settings(fields: Object) -> Object:
    """Removes from `fields` what it reads."""
    settings: Object = {}
    for name in [name for name in fields if name in _NUMBERS or name in _PASSED_ON]:
        word = str(value := fields.pop(name)).strip().lower()
        if name in _NUMBERS and word not in _NO_NUMBER:
            settings[name] = _number(name, value)
        elif name in _PASSED_ON and value not in (None, "", [], {}) and word not in _BLANKS:
            settings[name] = unquoted(value)
    # LiteLLM logs how long the answer was.
    for name in (*_LENGTHS, "completion_tokens") if "call_type" in fields else _LENGTHS:
        if name in fields and "max_tokens" not in settings:
            with suppress(ValueError):
                settings["max_tokens"] = _number("max_tokens", fields.pop(name))
    for name in ("function", "functions"):
        # A column with this name may hold anything.
        are_tools = any(each.keys() & _OF_A_FUNCTION for each in objects(_listed(fields.get(name))))
        if are_tools and not settings.get("tools"):
            settings["tools"] = fields.pop(name)
    if tools := _listed(settings.get("tools")):
        settings["tools"] = list(map(_tool, tools))
    return settings


def _listed(written: Any) -> list[Any]:
    if isinstance(value := unquoted(written), list):
        return list(map(unquoted, value))
    return [value] if isinstance(value, dict) else []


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


def _json_schema(schema: Object) -> Object:
    found = dict(schema)
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            found[key] = _JSON_TYPES.get(re.split(r"[\[,]", value)[0].lower(), value)
        elif isinstance(value, dict) and key != "default":
            found[key] = _json_schema(value)
    return found


def _number(name: str, value: Any) -> float:
    kind, low, high = _NUMBERS[name]
    written = "".join(unicodedata.normalize("NFKC", str(value)).split())
    written = written.replace("\u2212", "-").lstrip("'")
    # No count has three decimals, so there the mark groups thousands.
    if kind is int and re.fullmatch(r"[1-9]\d{0,2}([,.']\d{3})+", written):
        written = re.sub(r"\D", "", written)
    number = math.nan
    with suppress(ValueError):
        number = int(written) if written.isdigit() else float(written.replace(",", "."))
    if number == 0 and name in ("top_p", "repetition_penalty"):
        raise ValueError(f"{name} is 0, which vLLM refuses: give a number above 0")
    if low <= number <= high and abs(number) < 1e308 and kind(number) == number:
        return int(number) if kind is int else float(number)
    limits = f" from {low:g}" * (low > -math.inf) + f" to {high:g}" * (high < math.inf)
    raise ValueError(f"{name} is {value!r:.60}: give a {'whole ' * (kind is int)}number{limits}")
