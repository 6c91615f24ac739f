"""The environment that a child process starts with."""

import os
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


def for_child(own: Mapping[str, str]) -> dict[str, str]:
    """Ours without the keys, and with no telemetry unless the user asks for it. `own` wins."""
    inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    return {**_QUIET, **inherited, **own}
