"""Field types that accept a value the ways people write it, and give it one form."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, PlainValidator, TypeAdapter

from draftgate.config.flags.names import spelled_out
from draftgate.config.flags.refused import check_engine_options
from draftgate.processes.environment import KEY_VARIABLES

MAX_LENGTH = 128
_OFF = ("none", "off", "no", "false", "null")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_METHOD_SPELLINGS = {"native_mtp": "mtp", "eagle_3": "eagle3", "n_gram": "ngram"}


def snake(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_").lower()


def tidy_keys(data: Any) -> Any:
    """Spell keys in snake case, and drop those left empty."""
    if not isinstance(data, dict):
        return data
    tidy: dict[str, Any] = {}
    for written, value in data.items():
        key = snake(str(written))
        if key in tidy:
            raise ValueError(f"'{key}' is set twice: remove one")
        # A null length means something: vLLM's own default.
        if value is not None or key == "num_speculative_tokens":
            tidy[key] = value
    return tidy


def overlay(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """`base` with `top` laid over it, nested mappings merged."""
    merged = dict(base)
    for key, value in top.items():
        below, above = as_mapping(merged.get(key)), as_mapping(value)
        merged[key] = value if below is None or above is None else overlay(below, above)
    return merged


def as_mapping(value: Any) -> dict[str, Any] | None:
    """A file may hold one as JSON text, as a command line does."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else None


def nest(path: list[str], value: Any) -> dict[str, Any]:
    """`a.b: 1` as `{a: {b: 1}}`."""
    return {path[0]: nest(path[1:], value) if path[1:] else value}


def expand_dots(written: dict[str, Any], own: Collection[str] = ()) -> dict[str, Any]:
    """Options by their one name, with dotted keys nested."""
    options: dict[str, Any] = {}
    for key, value in written.items():
        head, *rest = key.split(".")
        if value is not None:
            head, value = spelled_out(snake(head), value, own)
            options = overlay(options, nest([head, *rest], value))
    return options


def method_name(word: str) -> str:
    # A dotted name is a class of the user's own.
    return word if "." in word else _METHOD_SPELLINGS.get(snake(word), snake(word))


def adapter_paths(modules: Any) -> dict[str, str]:
    """By name, those in `--lora-modules`, written as `name=path` or as JSON."""
    paths = {}
    for module in modules if isinstance(modules, list | tuple) else [modules]:
        if isinstance(module, str) and module.lstrip().startswith("{"):
            module = _json(module)
        if isinstance(module, dict):
            name, path = module.get("name"), module.get("path", "")
        else:
            name, _, path = str(module).partition("=")
        if name:
            paths[str(name)] = str(path)
    return paths


def is_off(value: Any) -> bool:
    """Where a path may stand. `./none` names a folder of that name."""
    return value is False or (isinstance(value, str) and value.strip().lower() in _OFF)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(f"{text} is not JSON. Put double quotes around each string") from None


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        if value.lstrip().startswith("["):
            return _json(value)
        return [word.strip() for word in value.split(",") if word.strip()]
    return [value] if isinstance(value, int) else value


def _name(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError(f"{name!r} cannot be a name: use printable characters")
    return name.strip()


def tenant_name(name: str) -> str:
    """It goes into headers, labels and logs."""
    if not re.fullmatch(r"[\w.@-]{1,64}", name := name.strip().lower(), re.ASCII):
        raise ValueError("a tenant's name is one word of up to 64 letters, digits and `_.@-`")
    return name


def duration(value: Any) -> Any:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", str(value).strip().lower())
    if not found or found[2] not in _SECONDS or not float(found[1]):
        raise ValueError(f"{value!r} is no duration: give seconds, or such as 90m, 12h or 30d")
    return float(found[1]) * _SECONDS[found[2]]


def _url(value: Any) -> str | None:
    if value is None or is_off(value) or not str(value).strip():
        return None
    try:
        parts = urlsplit(text := str(value).strip().rstrip("/"))
        is_plain = not (parts.query or parts.fragment or parts.username) and parts.port != 0
    except ValueError:
        is_plain = False
    if not (is_plain and parts.scheme in ("http", "https") and parts.hostname):
        raise ValueError("give a URL such as http://draftgate:8000, with no login and no query")
    return text.removesuffix("/v1")


def _checkpoint(source: str) -> str:
    source = _name(source)
    return str(Path.home() / source[2:]) if source.startswith("~/") else source


def _whole_number(value: Any) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        value = int(value)
    return value if type(value) is int and 0 <= value <= MAX_LENGTH else None


def _length(value: Any) -> int | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if (number := _whole_number(value)) is None:
        raise ValueError(f"{value!r} is no proposal length: give `auto` or 0 to {MAX_LENGTH}")
    return number


def _lengths(value: Any) -> tuple[int, ...]:
    written = _listed(value)
    numbers = [_whole_number(v) for v in written] if isinstance(written, list | tuple) else [None]
    if None in numbers or not any(numbers):
        raise ValueError(f"give whole numbers from 0 to {MAX_LENGTH}, at least one above 0")
    return tuple(sorted({number for number in numbers if number is not None}))


def _devices(devices: tuple[int, ...]) -> tuple[int, ...]:
    if not devices or min(devices) < 0 or len(set(devices)) < len(devices):
        raise ValueError("give each GPU's number once, counted from 0")
    return devices


def _size(value: Any) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(value))
    except ValueError:
        raise ValueError(f"{value!r} is no size: give bytes, or such as 500MB or 2GiB") from None


def _options(written: dict[str, Any]) -> dict[str, Any]:
    options = expand_dots(written)
    check_engine_options(options)
    adapter_paths(options.get("lora_modules", ()))
    return options


def _environment(written: Any) -> Any:
    if not isinstance(written, dict):
        return written
    for name, value in written.items():
        if not re.fullmatch(r"[^=\s\0]+", str(name)) or "\0" in str(value):
            raise ValueError(f"{name!r} cannot be set as an environment variable")
        if name in KEY_VARIABLES:
            raise ValueError(f"{name} is for the gateway: set it in draftgate's own environment")
    return {name: int(v) if isinstance(v, bool) else v for name, v in written.items()}


def _access_log(value: Any) -> Any:
    # YAML reads a bare `off` as false.
    return {False: "off", True: "text"}[value] if isinstance(value, bool) else str(value).lower()


Name = Annotated[str, AfterValidator(_name)]
Checkpoint = Annotated[str, AfterValidator(_checkpoint)]
Folder = Checkpoint
OptionalFolder = Annotated[Folder | None, BeforeValidator(lambda v: None if is_off(v) else v)]
TenantName = Annotated[str, AfterValidator(tenant_name)]
Duration = Annotated[float | None, BeforeValidator(lambda v: None if is_off(v) else duration(v))]
OptionalPath = Annotated[str | None, BeforeValidator(lambda v: None if is_off(v) else v)]
Method = Annotated[Name, AfterValidator(method_name)]
Words = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Devices = Annotated[tuple[int, ...], BeforeValidator(_listed), AfterValidator(_devices)]
Length = Annotated[
    int | Literal["auto"], PlainValidator(_length, json_schema_input_type=int | Literal["auto"])
]
Lengths = Annotated[tuple[int, ...], BeforeValidator(_lengths)]
Size = Annotated[int, BeforeValidator(_size)]
Options = Annotated[dict[str, Any], AfterValidator(_options)]
Environment = Annotated[dict[str, str], BeforeValidator(_environment)]
AccessLog = Annotated[Literal["text", "json", "off"], BeforeValidator(_access_log)]
Url = Annotated[str | None, BeforeValidator(_url)]
