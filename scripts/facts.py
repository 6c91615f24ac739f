"""`make facts`: rewrites all that follows from the supported versions."""

import os
import re
import subprocess
import sys
from pathlib import Path

from draftgate.config.vllm.versions import NEWEST, SUPPORTED
from draftgate.messages.variables import INTERPRETER_VARIABLE
from scripts import rigs

ROOT = Path(__file__).parents[1]
_IMAGE_TAG = re.compile(r"(vllm/vllm-openai[\w-]*:v)[\d.]*\d")


def rewritten() -> dict[Path, str]:
    """The files that name the image's base, as they should be."""
    files = ROOT / "docker/Dockerfile", ROOT / "docs/mi300x.md"
    return {f: _IMAGE_TAG.sub(rf"\g<1>{NEWEST.release}", f.read_text("utf-8")) for f in files}


def main() -> None:
    rigs.build_all()
    for version in SUPPORTED:
        env = os.environ | rigs.environment(version) | {INTERPRETER_VARIABLE: "1"}
        subprocess.run([sys.executable, "-m", "scripts.vllm_facts"], env=env, cwd=ROOT, check=True)
    # A new process, which reads the facts that were just written.
    subprocess.run([sys.executable, "-m", "scripts.chart_facts"], cwd=ROOT, check=True)
    for file, text in rewritten().items():
        file.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
