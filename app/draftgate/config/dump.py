"""Writing a `Config` back, with only what differs from the defaults."""

import hashlib
import json
from typing import Any

import yaml

from draftgate.config.schema import Config


def to_data(config: Config) -> dict[str, Any]:
    data = config.model_dump(mode="json", exclude_defaults=True)
    for name, model in config.models.items():
        if model.drafters:
            # Left out, `drafter` would mean the first one declared.
            data["models"][name]["drafter"] = model.drafter
    return {"version": config.version, **data}


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(to_data(config), sort_keys=False, allow_unicode=True)


def digest(value: Any) -> str:
    """Of settings, which may be secret. `tune` stores these, so the recipe must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
