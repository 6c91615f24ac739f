"""Writes what the chart knows of the gateway's settings and of vLLM's options."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from draftgate.config.flags.refused import HARMLESS, REFUSED
from draftgate.config.nodes import BACKENDS, OTHER_FRONTS
from draftgate.config.schema import CaptureSettings, Drafter, Model, Server, Tenant
from draftgate.config.vllm.facts import Facts, Value, known
from draftgate.host.installed import minor_version

CHART = Path(__file__).parents[1] / "helm" / "draftgate"
OPTIONS, SCHEMA = CHART / "files" / "options.json", CHART / "values.schema.json"


def options() -> dict[str, Any]:
    versions = {minor_version(facts.version): _spellings(facts) for facts in known()}
    nodes = {"backends": list(BACKENDS), "otherFronts": list(OTHER_FRONTS)}
    return {"refused": REFUSED, "harmless": HARMLESS, "nodes": nodes, "versions": versions}


def schema() -> dict[str, Any]:
    """With the keys that it lacks. None is removed, since released values may use it."""
    whole: dict[str, Any] = json.loads(SCHEMA.read_text())
    theirs = sorted({key for facts in known() for key in facts.keys})
    sections: dict[str, Iterable[str]] = {
        "server": Server.model_fields,
        "model": Model.model_fields,
        "capture": CaptureSettings.model_fields,
        "tenant": Tenant.model_fields,
        "drafter": [*Drafter.model_fields, *theirs],
    }
    for name, keys in sections.items():
        patterns = whole["definitions"][name]["patternProperties"]
        for key in keys:
            patterns.setdefault(f"^{key.replace('_', '[-_]')}$", {})
    return whole


def _spellings(facts: Facts) -> dict[str, Any]:
    spellings = {}
    for name, option in facts.options.items():
        spellings[name] = _takes(option)
        spellings |= {other: {"means": name} for other in (*option.aliases, *option.negations)}
    return spellings


def _takes(option: Value) -> dict[str, Any]:
    if option.values == "0":
        return {"takes": "switch"}
    takes = {
        "takes": option.type if option.type in ("int", "float") else None,
        "choices": list(option.choices),
        "bare": option.values in ("?", "*"),
    }
    return {key: value for key, value in takes.items() if value}


def _dump(value: Any, indent: str = "", taken: int = 0) -> str:
    """JSON with each short value on one line."""
    line = json.dumps(value, ensure_ascii=False)
    if taken + len(line) < 120 or not isinstance(value, dict):
        return line
    heads = {f"{indent}  {json.dumps(key)}: ": item for key, item in value.items()}
    rows = (head + _dump(item, f"{indent}  ", len(head)) for head, item in heads.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


if __name__ == "__main__":
    for file, content in ((OPTIONS, options()), (SCHEMA, schema())):
        file.write_text(_dump(content) + "\n", encoding="utf-8")
