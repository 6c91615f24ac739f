"""Revisions of the tiny heads."""

import json
import shutil

from safetensors.torch import load_file, save_file

from .store import checkpoint


def publish(folder, name, source="eagle3", change=None):
    """`change` gets the config and the tensors."""
    draft = shutil.copytree(checkpoint(source), folder / f".{name}")
    config = json.loads((draft / "config.json").read_text())
    tensors = {k: v.clone() for k, v in load_file(draft / "model.safetensors").items()}
    if change:
        change(config, tensors)
    (draft / "config.json").write_text(json.dumps(config))
    save_file(tensors, draft / "model.safetensors")
    return draft.rename(folder / name)
