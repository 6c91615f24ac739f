"""The options of `vllm serve`, read from its parser."""

import argparse
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from draftgate.config.fields import snake
from draftgate.engine.vllm_api import cli_args


def serve_options() -> dict[str, Any]:
    parser = cli_args.make_arg_parser(FlexibleArgumentParser())
    flags: dict[argparse.Action, list[str]] = {}
    # Unlike the help, this has the spellings that are kept only for old command lines.
    for flag, action in parser._option_string_actions.items():
        flags.setdefault(action, []).append(flag)
    return dict(sorted(_describe(a, found) for a, found in flags.items() if a.dest != "help"))


def attention_backends() -> list[str]:
    """The parser takes any text, and the config then looks it up, in any letter case."""
    return [*sorted(AttentionBackendEnum.__members__), "auto"]


def _describe(action: argparse.Action, flags: list[str]) -> tuple[str, dict[str, Any]]:
    first, *others = (flag for flag in flags if flag.startswith("--"))
    values = "append" if isinstance(action, argparse._AppendAction) else action.nargs
    negations = [f for f in others if values == 0 and _sets(action, f) != _sets(action, first)]
    choices = sorted(map(str, action.choices or ()))
    if action.dest == "attention_backend":
        choices = ["None", *attention_backends()]
    found = {
        "values": "1" if values is None else str(values),
        "type": None if values == 0 else _type(action),
        # A list that names this platform is another on a GPU.
        "choices": [] if current_platform.device_type in choices else choices,
        "short": [flag[1:] for flag in flags if not flag.startswith("--")],
        "aliases": sorted(snake(flag) for flag in others if flag not in negations),
        "negations": sorted(map(snake, negations)),
    }
    return snake(first), {key: value for key, value in found.items() if value}


def _sets(switch: Any, flag: str) -> object:
    switch(None, parsed := argparse.Namespace(), None, flag)
    return getattr(parsed, switch.dest)


def _type(action: argparse.Action) -> str | None:
    if type(action).__module__ != argparse.__name__:
        return None  # It reads its words itself.
    convert: Any = action.type or str
    if convert in (int, float):
        return convert.__name__
    try:
        return "text" if all(convert(text) == text for text in ("010", '{"a": 1}')) else None
    except Exception:
        return None
