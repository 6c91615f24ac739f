"""Turning raw settings into a `Config`, or into errors that say where and what to do."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from draftgate.config.files import Document, Place
from draftgate.config.schema import Config, Model, Section, Server
from draftgate.errors import ConfigError, nearest


def validate(data: dict[str, Any], document: Document) -> Config:
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        problems = (_describe(details, document) for details in error.errors())
        raise ConfigError("\n".join(dict.fromkeys(problems))) from None


def _describe(details: ErrorDetails, document: Document) -> str:
    place = tuple(str(part) for part in details["loc"] if part != "[key]")
    if details["type"] == "extra_forbidden":
        problem = _unknown_key(place)
    elif details["type"] == "missing":
        problem = "this key is required"
    elif details["type"] == "value_error":
        problem = details["msg"].removeprefix("Value error, ")
    elif details["type"] in ("model_type", "dict_type"):
        problem = "expected `key: value` lines here"
    elif place == ("version",):
        problem = "this release reads format 1. Upgrade draftgate to read this file"
    else:
        problem = f"{details['msg']}, not {details['input']!r:.60}"
    return f"{document.locate(place)}{'.'.join(place) or 'config'}: {problem}"


def _unknown_key(place: Place) -> str:
    section: type[Section] = Config if len(place) == 1 else Server if len(place) == 2 else Model
    key = place[-1]
    if key in ("api_key", "admin_key"):
        return f"keys are not read from this file. Set DRAFTGATE_{key.upper()} or its _FILE form"
    if section is Model and key in ("method", "num_speculative_tokens", "candidate_lengths"):
        return "unknown key here. It belongs inside a drafter"
    meant = nearest(key, section.model_fields)
    advice = f"Did you mean '{meant}'?" if meant else f"Known: {', '.join(section.model_fields)}."
    return f"unknown key. {advice}" + (" vLLM's options go under `engine:`" * (section is Model))
