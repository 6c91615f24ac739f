"""Builds each checkpoint on first use, into a cache that is keyed by the builders' source."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from . import tokenizer
from .models import BUILDERS

HERE = Path(__file__).resolve().parent
SOURCE = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.py")))
_FOLDER = Path(os.environ.get("TEST_CHECKPOINTS") or HERE.parents[1] / ".cache" / "tiny")
CACHE = _FOLDER / hashlib.sha256(SOURCE).hexdigest()[:12]


def checkpoint(name):
    """The folder of a tiny checkpoint. It is shared: copy it before changing anything."""
    if name not in BUILDERS:
        raise KeyError(f"no tiny checkpoint is named {name!r}: choose from {', '.join(BUILDERS)}")
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            built = Path(scratch) / name
            write(built, *BUILDERS[name]())
            try:
                built.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process got there first
                    raise
    return folder


def write(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    arrays = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.write(folder)
