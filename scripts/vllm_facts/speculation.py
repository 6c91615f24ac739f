"""vLLM's speculative methods and keys, and which of them it refuses together."""

import copy
import dataclasses
import json
import typing
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
from vllm.config.speculative import SpeculativeMethod

from scripts.vllm_facts.options import attention_backends

_SIZES = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 8,
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "model_type": "qwen3",
}
_HEADS = {
    "draft_model": {"architectures": ["Qwen3ForCausalLM"]},
    "eagle3": {"architectures": ["Eagle3Qwen3ForCausalLM"]},
    "dflash": {"architectures": ["DFlashDraftModel"]},
    "dspark": {"architectures": ["Qwen3DSparkModel"], "block_size": 2},
    "mtp": {
        "architectures": ["MiMoForCausalLM"],
        "model_type": "qwen2",
        "num_nextn_predict_layers": 1,
    },
    "ngram": None,
}
_LENGTH = "num_speculative_tokens"
_MOST_CHOICES_TRIED = 4


def methods() -> list[str]:
    return sorted(typing.get_args(SpeculativeMethod))


def keys() -> dict[str, Any]:
    fields = SpeculativeConfig.__pydantic_fields__
    names = sorted(field.name for field in dataclasses.fields(SpeculativeConfig) if field.init)
    found = {name: _schema(fields[name]) for name in names}
    return found | {"attention_backend": {"type": "text", "choices": attention_backends()}}


def _schema(field: Any) -> dict[str, Any]:
    """Empty for any type but a switch, a number, a text or a choice."""
    kinds = set(typing.get_args(field.annotation) or [field.annotation]) - {type(None)}
    if str in kinds:
        return {"type": "text"}
    is_choice = typing.Literal in map(typing.get_origin, (field.annotation, *kinds))
    if not is_choice and not kinds <= {bool, int, float}:
        return {}
    schema = TypeAdapter(typing.Annotated[field.annotation, *field.metadata, None]).json_schema()
    schema |= schema.get("anyOf", [{}])[0]
    if "enum" in schema:
        return {"choices": sorted(schema["enum"])}
    found = {"type": {"boolean": "bool", "integer": "int", "number": "float"}[schema["type"]]}
    return found | {"minimum": schema["minimum"]} if "minimum" in schema else found


def refusals(folder: Path) -> dict[str, dict[str, str]]:
    """By `key` or `key=choice`, then by method: vLLM's words. Each is tried on a tiny pair."""
    found: dict[str, dict[str, str]] = {}
    for number, (method, head) in enumerate(_HEADS.items()):
        pair: dict[str, Any] = {"method": method, _LENGTH: 2}
        if head and method != "mtp":
            pair["model"] = _write(folder / f"head{number}", head)
        own = _HEADS["mtp" if method == "mtp" else "draft_model"]
        target = ModelConfig(_write(folder / f"target{number}", own))
        assert not (fault := _refusal(target, pair)), f"{method}: {fault}"
        for name, setting in _settings().items():
            if fault := _refusal(target, pair | setting):
                found.setdefault(name, {})[method] = fault.replace(str(folder), "")
    return dict(sorted(found.items()))


def _settings() -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {f"{_LENGTH}=None": {_LENGTH: None}}
    for key, schema in keys().items():
        if len(choices := schema.get("choices", ())) <= _MOST_CHOICES_TRIED:
            settings |= {f"{key}={choice}": {key: choice} for choice in choices}
        if schema.get("type") == "bool":
            settings |= {f"{key}={truth}": {key: truth} for truth in (False, True)}
        elif schema.get("type") in ("int", "float") and key != _LENGTH:
            settings[key] = {key: 1}
    return settings


def _write(folder: Path, config: Any) -> str:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_SIZES | config))
    return str(folder)


def _refusal(target: Any, settings: dict[str, Any]) -> str | None:
    try:
        SpeculativeConfig(
            target_model_config=copy.copy(target),
            target_parallel_config=ParallelConfig(),
            **{key: value for key, value in settings.items() if value is not None},
        )
    except ValidationError as error:
        return error.errors()[0]["msg"].removeprefix("Value error, ")
    except TypeError as error:
        return str(error)
    return None
