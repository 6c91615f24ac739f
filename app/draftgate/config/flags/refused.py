"""The `vllm serve` options that cannot go to an engine, each with its reason."""

import json
import math
import re
from typing import Any

from draftgate.config.flags.names import as_flag

# Far above any real option, and below what pydantic and PyYAML can write.
MAX_DEPTH = 64

_SERVER = "the gateway owns it. Set it under `server:`"
_DRAFTER = "declare the drafter under `drafter:` or `drafters:` instead"
_NO_GRPC = "draftgate serves HTTP only"
_ONE_FRONT = "each model has one API process. Run replicas to scale out"

REFUSED = {
    **dict.fromkeys(("host", "port", "uds", "root_path", "shutdown_timeout"), _SERVER),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs"), _SERVER),
    **dict.fromkeys(("ssl_ciphers", "enable_ssl_refresh", "allow_credentials"), _SERVER),
    **dict.fromkeys(("allowed_origins", "allowed_methods", "allowed_headers"), _SERVER),
    **dict.fromkeys(("speculative_config", "spec_method", "spec_model", "spec_tokens"), _DRAFTER),
    **dict.fromkeys(("grpc", "grpc_port"), _NO_GRPC),
    "api_server_count": _ONE_FRONT,
    "data_parallel_multi_port_external_lb": _ONE_FRONT,
    "api_key": "keys belong to the gateway. Set DRAFTGATE_API_KEY",
    "model": "name it in the model's own `model:`",
    "served_model_name": "the model's key is its name, and `aliases:` adds more",
    "config": "write the options under `engine:`",
}
# Values that ask for what draftgate does anyway.
HARMLESS: dict[str, Any] = {"api_server_count": 1}


def refusal(option: str, value: Any) -> str | None:
    """Why an engine cannot take this option, if it cannot."""
    if option not in REFUSED or value is False or str(HARMLESS.get(option)) == str(value):
        return None
    return f"{as_flag(option)} cannot be honoured here: {REFUSED[option]}"


def check_engine_options(options: dict[str, Any]) -> None:
    for option, value in options.items():
        if reason := refusal(option, value) or value_fault(option, value):
            raise ValueError(reason)


def value_fault(option: str, value: Any) -> str | None:
    """Why a value would not reach the engine as written, if so. It may be secret: never quoted."""
    fault = _fault(option, 0) or _fault(value, 0)
    return fault and f"{as_flag(option)} {fault}"


def _fault(value: Any, depth: int, in_text: bool = False) -> str | None:
    too_deep = f"is nested more than {MAX_DEPTH} levels deep. Check its brackets and dots"
    if depth > MAX_DEPTH:
        return too_deep
    if isinstance(value, dict | list):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return next(filter(None, (_fault(part, depth + 1, in_text) for part in parts)), None)
    if isinstance(value, float) and not (math.isfinite(value) or in_text):
        return "holds NaN or an infinity. Give a finite number, such as 1e30"
    if not isinstance(value, str):
        return None
    if re.search(r"[\ud800-\udfff]", value):
        return "holds characters that are not UTF-8. Type it again, in a UTF-8 terminal or file"
    try:
        # Some options are read as JSON only later.
        is_json = value.lstrip().startswith(("[", "{"))
        return _fault(json.loads(value), depth, in_text=True) if is_json else None
    except RecursionError:
        return too_deep
    except ValueError:
        return None
