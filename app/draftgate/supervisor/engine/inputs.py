"""The local files and folders that an engine reads at its start."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from draftgate.config.fields import as_mapping
from draftgate.config.schema import Model
from draftgate.drafters.checkpoints.files import MAX_BYTES
from draftgate.drafters.findings import Finding
from draftgate.drafters.plan import Plan
from draftgate.host.files import weights_in

# Any option may name a file. A folder counts only under these, since vLLM writes into others.
_FOLDERS = ("tokenizer", "hf_config_path", "generation_config", "lora_modules", "default_mm_loras")
_VARIABLES = ("VLLM_LOGGING_CONFIG_PATH", "VLLM_TUNED_CONFIG_FOLDER")
_FREE_FORM = "additional_config"


def checkpoints(model: Model, plan: Plan) -> list[str]:
    """Hub ids among them."""
    draft = plan.speculation.vllm_config.get("model") if plan.speculation else None
    return [str(path) for path in (model.model, draft, *model.adapter_paths.values()) if path]


def weights(model: Model, plan: Plan) -> dict[str, str]:
    return {k: v for path in checkpoints(model, plan) for k, v in weights_in(path).items()}


def paths(model: Model, plan: Plan) -> list[str]:
    found = [*checkpoints(model, plan), *(plan.env[key] for key in _VARIABLES if key in plan.env)]
    for option, value in plan.engine.items():
        counts = os.path.exists if option in _FOLDERS else os.path.isfile
        found += filter(counts, _texts(value)) if option != _FREE_FORM else ()
    return list(dict.fromkeys(found))


def relocated(plan: Plan, moved: Mapping[str, str]) -> Plan:
    """With other paths in the place of some."""
    if not moved:
        return plan

    def move(value: Any) -> Any:
        return _mapped(value, lambda text: moved.get(text, text))

    if speculation := plan.speculation:
        speculation = speculation.model_copy(update={"vllm_config": move(speculation.vllm_config)})
    return replace(plan, speculation=speculation, engine=move(plan.engine), env=move(plan.env))


def fault_in(model: Model, plan: Plan, about_target: Iterable[Finding] = ()) -> str | None:
    """Why an engine is certain not to start on this host, so that none is stopped for it."""
    template = str(plan.engine.get("chat_template", ""))
    for path in (*checkpoints(model, plan), template):
        if path.startswith(("/", "./", "../")) and "\n" not in path and not os.path.exists(path):  # noqa: PTH110
            return f"{path} does not exist. Check the path, and that it is mounted."
    for file in (f for path in checkpoints(model, plan) for f in Path(path).glob("*.safetensors")):
        if not _is_whole(file):
            return f"{file} is cut short or damaged. Wait until it is written, or copy it again."
    return next(
        (str(each) for each in (*about_target, *plan.findings) if each.cause == "absent"), None
    )


def _is_whole(file: Path) -> bool:
    try:
        with file.open("rb") as data:
            size = int.from_bytes(data.read(8), "little")
            tensors = json.loads(data.read(min(size, MAX_BYTES)))
        ends = (each["data_offsets"][1] for name, each in tensors.items() if name != "__metadata__")
        return bool(file.stat().st_size >= 8 + size + max(ends, default=0))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def _texts(value: Any) -> list[str]:
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    _mapped(value, note)
    return found


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """Each text that may be a path, also inside JSON and after `name=`."""
    if isinstance(value, dict):
        return {key: _mapped(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(each, change) for each in value]
    if not isinstance(value, str):
        return value
    if (mapping := as_mapping(value)) is not None:
        return json.dumps(_mapped(mapping, change))
    name, sign, path = value.partition("=")
    return name + sign + change(path) if sign and change(value) == value else change(value)
