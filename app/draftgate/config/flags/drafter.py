"""`--drafter` and vLLM's speculative flags, applied to a model's raw settings."""

import json
from typing import Any

from draftgate.config import fields
from draftgate.config.flags.names import as_flag
from draftgate.config.schema import NONE, UNKNOWN, UNNAMED, select_drafter
from draftgate.errors import ConfigError

_KEY_OF_FLAG = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
DRAFTER_OPTIONS = ("drafter", "speculative_config", *_KEY_OF_FLAG)


def apply_drafter_flags(model: dict[str, Any], flags: dict[str, Any]) -> None:
    for flag, value in flags.items():
        if value is True:
            raise ConfigError(f"{as_flag(flag)} needs a value")
    if fields.is_off(flags.get("spec_model")):
        flags = {"drafter": NONE}
    keys = _speculative_config(flags.get("speculative_config", {}))
    keys |= {key: flags[flag] for flag, key in _KEY_OF_FLAG.items() if flag in flags}
    drafters = model.setdefault("drafters", {})

    if "drafter" in flags:
        model["drafter"] = select_drafter(flags["drafter"], drafters)
        if model["drafter"] == NONE:
            return  # Appended to a working line, it gives that line's baseline.
        method = drafters[model["drafter"]].get("method")
        if method and fields.method_name(str(keys.get("method", method))) != method:
            raise ConfigError(
                f"--drafter selects {method}, but the speculative options say {keys['method']}. "
                "Remove one"
            )
    elif keys.keys() & {"method", "model", "subfolder"}:
        if keys.get("model") in ("ngram", "[ngram]"):
            keys = {"method": "ngram", **{k: v for k, v in keys.items() if k != "model"}}
        if "speculative_config" in flags or "spec_method" in flags:
            keys = _with_vllm_defaults(keys)
        model["drafter"] = fields.method_name(str(keys.get("method", UNNAMED)))
        drafters[model["drafter"]] = {}
    elif keys and "speculative_config" in flags and model.get("drafter", NONE) == NONE:
        # The model may be a speculators checkpoint, which brings its drafter along.
        model["drafter"], drafters[UNNAMED] = UNNAMED, _with_vllm_defaults({"method": UNKNOWN})
    if not keys:
        return
    if model.get("drafter", NONE) == NONE:
        raise ConfigError(
            "the speculative options have no drafter to apply to. Add --drafter or --spec-model"
        )
    drafters[model["drafter"]] |= keys


def _speculative_config(value: Any) -> dict[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"--speculative-config is not JSON: {error}. Put it in single quotes, with double "
            "quotes inside"
        ) from None
    except (ValueError, RecursionError):
        raise ConfigError(
            "--speculative-config holds a number too long or a list too deep to read. Shorten it"
        ) from None
    if not isinstance(value, dict):
        raise ConfigError('--speculative-config takes a JSON object, as in {"method": "ngram"}')
    return dict(fields.tidy_keys(value))


def _with_vllm_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """A line written for vLLM keeps vLLM's defaults where ours differ."""
    defaults: dict[str, Any] = {"num_speculative_tokens": None}
    if keys.get("method") == "ngram":
        window = keys.get("prompt_lookup_min", keys.get("prompt_lookup_max", 5))
        defaults |= {"prompt_lookup_min": window, "prompt_lookup_max": window}
    return defaults | keys
