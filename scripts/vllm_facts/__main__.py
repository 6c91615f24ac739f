"""Writes what `check` needs to know about the vLLM that this interpreter imports.

`make facts` runs it for each supported version.
"""

import argparse
import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from draftgate.config.vllm.facts import FOLDER
from draftgate.engine import cpu
from draftgate.engine.patches import hooks
from draftgate.host.installed import minor_version


def gather() -> dict[str, Any]:
    os.environ["HF_HUB_OFFLINE"] = "1"
    logging.disable(logging.ERROR)
    hooks.install()
    import vllm

    from scripts.vllm_facts import architectures, options, rocm, routes, speculation

    cpu.inspect_models_in_place()
    with tempfile.TemporaryDirectory(prefix="pairs-") as folder:
        refusals = speculation.refusals(Path(folder))
    return {
        "version": vllm.__version__.partition("+")[0],
        "options": options.serve_options(),
        "routes": routes.routes(),
        "methods": speculation.methods(),
        "keys": speculation.keys(),
        "refusals": refusals,
        "drafters": architectures.drafters(),
        "speculators": architectures.speculators(),
        "carriers": architectures.carriers(),
        **architectures.targets(),
        "media_prefix_types": architectures.media_prefix_types(),
        # Last, since it leaves vLLM's modules believing in a GPU.
        "rocm_backends": rocm.backends(),
    }


def as_text(value: Any, depth: int = 0) -> str:
    """An entry a line, so that a new version's changes read as a diff."""
    if depth > 1 or not isinstance(value, dict | list) or not value:
        return json.dumps(value)
    if isinstance(value, list):
        lines, ends = [json.dumps(item) for item in value], "[]"
    else:
        lines = [f"{json.dumps(key)}: {as_text(item, depth + 1)}" for key, item in value.items()]
        ends = "{}"
    body = ",\n".join(" " * (depth + 1) + line for line in lines)
    return f"{ends[0]}\n{body}\n{' ' * depth}{ends[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.vllm_facts", description=__doc__)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="Default: the package's own.")
    folder, facts = parser.parse_args().folder, gather()
    file = folder / f"{minor_version(facts['version'])}.json"
    file.write_text(as_text(facts) + "\n")
    print(f"Wrote {file}")


if __name__ == "__main__":
    main()
