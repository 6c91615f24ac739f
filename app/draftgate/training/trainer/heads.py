"""A new head's way out of the trainer."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def export(checkpoint: Path, target: str, folder: Path) -> None:
    """The config and the weights alone."""
    with whole(folder) as draft:
        for file in checkpoint.glob("*.safetensors*"):
            shutil.copyfile(file, draft / file.name)
        write_config(json.loads((checkpoint / "config.json").read_bytes()), target, draft)


@contextmanager
def whole(folder: Path) -> Iterator[Path]:
    """A folder to fill, which takes its name only once it is full."""
    draft = folder.with_suffix(".tmp")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    yield draft
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


def write_config(config: dict[str, Any], target: str, folder: Path) -> None:
    # `auto_map` names code that is not copied, and that vLLM does not need.
    config = {key: value for key, value in config.items() if key != "auto_map"}
    if section := config.get("speculators_config"):
        verifier = {"architectures": [], **section["verifier"], "name_or_path": target}
        config["speculators_config"] = section | {"verifier": verifier}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")
