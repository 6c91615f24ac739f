"""Installs the trainer without changing a package that vLLM uses.

speculators caps some of those below the versions in vLLM's builds. So it goes, with what it needs
and this Python lacks, into a folder that only the trainer's process puts on its path.
`python -m draftgate.training.install` does that ahead of the first `train`.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from draftgate.errors import DraftgateError
from draftgate.host import installed
from draftgate.measuring.progress import say

SPECULATORS = "0.9.0"
"""The trainer reaches into its internals."""
VARIABLE = "DRAFTGATE_TRAINER_PATH"


def trainer_path(env: Mapping[str, str]) -> str | None:
    """The trainer's folder, filled on first use. None where this Python has the trainer itself."""
    if not env.get(VARIABLE) and installed.version("speculators") == SPECULATORS:
        return None
    folder = env.get(VARIABLE) or _default_folder(env)
    found = metadata.distributions(name="speculators", path=[folder, *sys.path])
    if next((each.version for each in found), None) != SPECULATORS:
        say(f"Installing speculators {SPECULATORS} in {folder}. No other package is changed.")
        _install(folder)
    return folder


def _default_folder(env: Mapping[str, str]) -> str:
    """What the folder must hold depends on this Python's own packages."""
    own = [sys.prefix, sys.version, SPECULATORS, *map(installed.version, ("torch", "transformers"))]
    name = f"trainer-{hashlib.sha256(repr(own).encode()).hexdigest()[:12]}"
    return str(Path(env.get("XDG_CACHE_HOME") or "~/.cache", "draftgate", name).expanduser())


def _install(folder: str) -> None:
    trainer = f"speculators=={SPECULATORS}"
    [own] = _plan("--no-deps", "--ignore-installed", trainer)
    # It asks for torchvision and torchaudio and imports neither, and torch is vLLM's own.
    needs = [
        need
        for need in own["requires_dist"]
        if "extra ==" not in need and not need.startswith("torch")
    ]
    lacking = ["{name}=={version}".format(**each) for each in _plan(*needs)]
    # The trainer comes last, so that it is there only if the rest is.
    for packages in filter(None, (lacking, [trainer])):
        _pip("--no-deps", "--upgrade", "--target", folder, *packages)


def _plan(*words: str) -> list[dict[str, Any]]:
    report = json.loads(_pip("--dry-run", "--report", "-", *words))
    return [item["metadata"] for item in report["install"]]


def _pip(*words: str) -> str:
    command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--quiet", *words]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise DraftgateError(
            f"the trainer could not be installed: {done.stderr.strip()[-600:]}\n  It needs pip, "
            "which draftgate's `train` extra brings, and a package index. Or run `python -m "
            f"{__spec__.name}` on a like host, with {VARIABLE} set to a folder, and copy that"
        )
    return done.stdout


if __name__ == "__main__":
    try:
        print(trainer_path(os.environ) or "This Python has the trainer itself.")
    except DraftgateError as error:
        sys.exit(str(error))
