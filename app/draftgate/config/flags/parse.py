"""Reading a `vllm serve` command line into options, without vLLM."""

import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from draftgate.config.fields import nest, overlay, snake
from draftgate.config.flags.names import all_options, meaning
from draftgate.config.flags.refused import MAX_DEPTH, value_fault
from draftgate.config.schema import MODEL_FLAGS, CaptureSettings, Model, Server
from draftgate.errors import ConfigError

SHORT_FLAGS = {"O": "optimization_level"} | {
    short: name for name, option in all_options().items() for short in option.short
}
_SETTINGS = {
    **Server.model_fields,
    **{name: Model.model_fields[name] for name in MODEL_FLAGS},
    **{f"capture_{name}": field for name, field in CaptureSettings.model_fields.items()},
}
OWN_OPTIONS = ("drafter", *_SETTINGS)
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?)([kmgt])|([0-9]{1,20})([KMGT])")
# Every word after one of these is its own, so the model cannot stand there.
_NAME_LISTS = ("served_model_name", "api_key", "lora_modules")
_OWN_TEXT = ("aliases", "drafter", "capture", "dir", "capture_dir", "log_dir", "lora_modules")


@dataclass
class _Flag:
    path: list[str]
    values: list[str] = field(default_factory=list)
    negated: bool = False

    @property
    def is_switch(self) -> bool:
        name = self.path[0]
        if name in _SETTINGS:
            return _SETTINGS[name].annotation is bool
        return self.negated or (name in all_options() and all_options()[name].values == "0")


def takes_text(name: str) -> bool:
    """Whether its value is a name, a path or a secret, however much it looks like a number."""
    option = all_options().get(name)
    is_text = option and option.type == "text" and name != "optimization_level"
    return name in _OWN_TEXT or bool(is_text)


def parse_flags(words: list[str], *, model_known: bool) -> dict[str, Any]:
    """Options by snake-case name. The positional argument becomes `model`."""
    positional: list[str] = []
    flags: list[_Flag] = []
    values = positional
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            if flags and flags[-1].path == ["api_key"] and not flags[-1].values:
                # Before the word can be echoed as an unknown option.
                raise ConfigError(
                    "--api-key needs a value. Write --api-key=KEY if it starts with -"
                )
            flags.append(_flag(word))
            values = positional if flags[-1].values else flags[-1].values
        elif flags and flags[-1].is_switch and word.lower() not in ("true", "false", "0", "1"):
            positional.append(word)
        else:
            values.append(word)
    if not (positional or model_known or any(flag.path == ["model"] for flag in flags)):
        positional = _take_stray_value(flags)
    if len(positional) > 1:
        raise ConfigError(
            f"{len(positional)} arguments stand without a flag, and only the model may. "
            "For several models, use --config"
        )
    options: dict[str, Any] = {}
    for flag in flags:
        options = _add(options, flag)
    return {**options, "model": _checked("model", positional[0])} if positional else options


def _flag(word: str) -> _Flag:
    if level := re.fullmatch(r"-O=?(\d)", word):
        return _Flag(["optimization_level"], [level[1]])
    name, equals, value = word.partition("=")
    head, *rest = name.split(".")
    if not head.startswith("--") and head[1:] not in SHORT_FLAGS:
        raise ConfigError(f"unknown option {head}. Use its long name")
    head = snake(head) if head.startswith("--") else SHORT_FLAGS[head[1:]]
    head, negated = meaning(head, OWN_OPTIONS)
    if head.startswith("no_") and head not in all_options():
        head, negated = head.removeprefix("no_"), True
    return _Flag([head, *rest], [value] if equals else [], negated)


def _take_stray_value(flags: list[_Flag]) -> list[str]:
    """The model, where it follows a flag's one value, or a switch that only a newer vLLM has."""
    for flag in reversed(flags):
        if len(flag.values) > 1 and flag.path[0] not in _NAME_LISTS:
            return [flag.values.pop()]
    for flag in reversed(flags):
        if flag.values and flag.path[0] not in (*all_options(), *OWN_OPTIONS):
            return [flag.values.pop()]
    return []


def _add(options: dict[str, Any], flag: _Flag) -> dict[str, Any]:
    name = flag.path[0]
    if len(flag.path) > 1:
        if len(flag.values) != 1:
            raise ConfigError(f"--{'.'.join(flag.path)} takes one value")
        path = flag.path[: MAX_DEPTH + 2]  # Enough to be refused, and not to overflow the stack.
        if path[-1].endswith("+"):
            path[-1] = path[-1][:-1]
            value = _at(options, path) + flag.values[0].split(",")
        else:
            value = _nested_value(flag.values[0])
        return overlay(options, {name: _checked(name, nest(path[1:], value))})
    if not flag.values:
        if name == "middleware" and not flag.negated:
            raise ConfigError("--middleware needs a value")
        return {**options, name: _checked(name, not flag.negated)}
    if flag.is_switch:
        truth = _checked(name, flag.values[-1]).lower()
        truths = {"true": True, "1": True, "false": False, "0": False}
        return {**options, name: truths[truth] != flag.negated if truth in truths else truth}
    values = [_checked(name, text if takes_text(name) else _typed(text)) for text in flag.values]
    if name == "middleware":
        return {**options, name: [*_at(options, [name]), *values]}
    return {**options, name: values if len(values) > 1 else values[0]}


def _checked(name: str, value: Any) -> Any:
    # A key is only ever hashed.
    if name != "api_key" and (fault := value_fault(name, value)):
        raise ConfigError(fault)
    return value


def _at(options: Any, path: list[str]) -> list[Any]:
    for key in path:
        options = options.get(key) if isinstance(options, dict) else None
    return options if isinstance(options, list) else []


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _nested_value(text: str) -> Any:
    """As vLLM reads it: 1k is 1,000 and 1K is 1,024."""
    if size := _SIZE.fullmatch(text):
        number, unit = filter(None, size.groups())
        base = 1000 if unit.islower() else 1024
        return int(Decimal(number) * base ** ("kmgt".index(unit.lower()) + 1))
    return _json_or_text(text)


def _typed(text: str) -> Any:
    """A mapping or a number where that gives vLLM the same meaning back; otherwise the text."""
    value = _json_or_text(text)
    exact_number = type(value) in (int, float) and str(value) == text
    return value if isinstance(value, dict) or exact_number else text
