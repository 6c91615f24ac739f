"""Adds the `train` extra to an image without changing a package that vLLM uses.

speculators caps some of those below their newest versions. So what it needs and the base lacks goes
into the folder given, which only the trainer's process puts on its path.
"""

import json
import subprocess
import sys
from importlib import metadata


def install(*words: str) -> str:
    command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--quiet", *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def needs(package: str, extra: str = "") -> list[str]:
    lines = (line.partition(";") for line in metadata.requires(package) or ())
    return [wanted for wanted, _, marker in lines if (extra in marker if extra else not marker)]


install("--no-deps", *needs("draftgate", "train"))
# It asks for torchvision and torchaudio and imports neither, and torch is the base's own.
wanted = [line for line in needs("speculators") if not line.startswith("torch")]
report = json.loads(install("--dry-run", "--report", "-", *wanted))
if lacking := ["{name}=={version}".format(**item["metadata"]) for item in report["install"]]:
    install("--no-deps", "--target", sys.argv[1], *lacking)
