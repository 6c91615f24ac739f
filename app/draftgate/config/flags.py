"""Reading a `vllm serve` command line into options, without vLLM."""

import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from draftgate.config.fields import nest, overlay, snake
from draftgate.config.vllm_options import MAX_DEPTH, value_fault
from draftgate.errors import ConfigError

SHORT_FLAGS = {
    "ac": "attention_config",
    "asc": "api_server_count",
    "cc": "compilation_config",
    "dc": "diffusion_config",
    "dcp": "decode_context_parallel_size",
    "dp": "data_parallel_size",
    "dpa": "data_parallel_address",
    "dpb": "data_parallel_backend",
    "dpe": "data_parallel_external_lb",
    "dph": "data_parallel_hybrid_lb",
    "dpl": "data_parallel_size_local",
    "dpm": "data_parallel_multi_port_external_lb",
    "dpn": "data_parallel_rank",
    "dpp": "data_parallel_rpc_port",
    "dpr": "data_parallel_start_rank",
    "ep": "enable_expert_parallel",
    "n": "nnodes",
    "O": "optimization_level",
    "pcp": "prefill_context_parallel_size",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "r": "node_rank",
    "sc": "speculative_config",
    "tp": "tensor_parallel_size",
}
_SWITCH = re.compile(
    r"(enable|disable|enforce|trust|skip|no|use|allow|return|exclude|aggregate|calculate)_.*"
    r"|.*_only|async_scheduling|numa_bind|log_error_stack|monokernel|per_request_length"
)
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?)([kmgt])|([0-9]{1,20})([KMGT])")
_MANY_VALUES = ("served_model_name", "api_key", "lora_modules")
# Their values are names or secrets, however much they look like numbers.
_TEXT = (
    *_MANY_VALUES,
    *("model", "spec_model", "revision", "hf_token", "chat_template", "capture_dir"),
)


@dataclass
class _Flag:
    path: list[str]
    values: list[str] = field(default_factory=list)


def parse_flags(words: list[str], *, model_known: bool = False) -> dict[str, Any]:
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
    return _Flag([head, *rest], [value] if equals else [])


def _take_stray_value(flags: list[_Flag]) -> list[str]:
    """The model, where it follows a flag: after a switch, or after another flag's one value."""
    for flag in reversed(flags):
        takes = 0 if _SWITCH.fullmatch(flag.path[0]) else 1
        if len(flag.values) > takes and flag.path[0] not in _MANY_VALUES:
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
        if name == "middleware":
            raise ConfigError("--middleware needs a value")
        return {**options, name.removeprefix("no_"): _checked(name, not name.startswith("no_"))}
    values = [_checked(name, text if name in _TEXT else _typed(text)) for text in flag.values]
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
