"""A model's `engine:` options, checked by vLLM's own parser."""

import argparse
import dataclasses
import json
from typing import Any, NoReturn

from vllm.config import SpeculativeConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

from draftgate.config.flags.names import as_flag
from draftgate.config.flags.refused import REFUSED, refusal
from draftgate.config.schema import MODEL_FLAGS, Drafter, Server
from draftgate.engine.vllm_api import cli_args
from draftgate.errors import ConfigError, nearest
from draftgate.messages.launch import Launch

_OUR_FLAGS = ("drafter", "skip_check", *MODEL_FLAGS, *Server.model_fields)


def arguments_for(launch: Launch, options: dict[str, Any]) -> argparse.Namespace:
    speculation = launch.speculation
    per_request = "per_request_spec_decode_metrics"
    if speculation:
        options = {per_request: "summary", **options}
    else:
        # vLLM refuses it without a drafter, and the same options must serve after a fallback.
        options = {key: value for key, value in options.items() if key != per_request}
    place = f"{launch.place}.engine"
    try:
        args = parse_options(launch.model, options)
        place = f"{launch.place}.drafters.{launch.drafter}"
        check_speculative_keys(speculation.vllm_config if speculation else {})
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
    args.served_model_name = [launch.name]
    args.uds = launch.socket
    # A service manager may signal every process, and vLLM would then cut its answers short.
    # The gateway bounds the wait.
    args.shutdown_timeout = 3600
    args.speculative_config = dict(speculation.vllm_config) if speculation else None
    return args


def parse_options(model: str, options: dict[str, Any]) -> argparse.Namespace:
    parser = cli_args.make_arg_parser(FlexibleArgumentParser())
    parser.error = _refuse
    words = [word for key, value in options.items() for word in _words(parser, key, value)]
    args: argparse.Namespace = parser.parse_args(words)
    args.model = args.model_tag = model
    try:
        cli_args.validate_parsed_serve_args(args)
    except (TypeError, ValueError) as error:
        _refuse(str(error).removeprefix("Error: "))
    return args


def check_speculative_keys(config: dict[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(SpeculativeConfig)]
    for key in config:
        if key not in known:
            meant = nearest(key, [*known, *Drafter.model_fields])
            _refuse(f"unknown key '{key}'." + (f" Did you mean '{meant}'?" if meant else ""))


def _refuse(message: str) -> NoReturn:
    raise ConfigError(message)


def _words(parser: argparse.ArgumentParser, key: str, value: Any) -> list[str]:
    actions = parser._option_string_actions
    flag = _find_flag(key, [flag for flag in actions if flag.startswith("--")])
    action = actions[flag]
    if action.dest in REFUSED:
        # A refused option may hide behind an abbreviation. One that passes changes nothing.
        if reason := refusal(action.dest, value):
            _refuse(reason)
        return []
    if action.nargs == 0 and str(value).lower() in ("true", "false"):
        if str(value).lower() == "true":
            return [flag]
        return [negated] if (negated := f"--no-{flag[2:]}") in actions else []
    if value is True:
        return [flag]
    if not isinstance(value, list):
        return [f"{flag}={_text(value)}"]
    if isinstance(action, argparse._AppendAction):
        return [f"{flag}={_text(item)}" for item in value]
    if action.nargs in ("+", "*"):
        return [flag, *map(_text, value)] if value else []
    joined = ",".join(map(str, value)) if action.dest == "device_ids" else json.dumps(value)
    return [f"{flag}={joined}"]


def _find_flag(key: str, flags: list[str]) -> str:
    flag = as_flag(key)
    # argparse, and so `vllm serve`, takes any unique abbreviation.
    matches = [flag] if flag in flags else [known for known in flags if known.startswith(flag)]
    if len(matches) == 1:
        return matches[0]
    meant = nearest(key, [*(known[2:].replace("-", "_") for known in flags), *_OUR_FLAGS])
    _refuse(f"vLLM has no option '{key}'." + (f" Did you mean '{meant}'?" if meant else ""))


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)
