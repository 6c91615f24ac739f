"""The environment that a child process starts with."""

import os
import re
from collections.abc import Mapping

KEY_VARIABLES = (
    "VLLM_API_KEY",
    "DRAFTGATE_API_KEY",
    "DRAFTGATE_API_KEY_FILE",
    "DRAFTGATE_ADMIN_KEY",
    "DRAFTGATE_ADMIN_KEY_FILE",
    "DRAFTGATE_PEER_KEY",
    "DRAFTGATE_PEER_KEY_FILE",
)
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
# A link's other variables. vLLM warns of each unknown one with its prefix, or refuses to start.
_VLLM_LINK = re.compile(r"VLLM_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*)")


def for_child(own: Mapping[str, str]) -> dict[str, str]:
    """Ours without the keys, and with no telemetry unless the user asks for it. `own` wins."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in KEY_VARIABLES and not is_service_link(name, value)
    }
    return {**_QUIET, **inherited, **own}


def is_service_link(name: str, value: str) -> bool:
    """Kubernetes sets NAME_PORT=tcp://... for each Service, where programs expect a number."""
    is_address = name.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://"))
    return is_address or bool(_VLLM_LINK.fullmatch(name))
