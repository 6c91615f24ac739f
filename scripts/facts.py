"""`make facts`: rewrites all that follows from the supported versions and the patch table."""

import os
import re
import subprocess
import sys
from pathlib import Path

from draftgate.config.vllm.versions import NAMES, NEWEST, SUPPORTED
from draftgate.engine.patches.table import PATCHES
from draftgate.messages.variables import INTERPRETER_VARIABLE
from scripts import rigs

ROOT = Path(__file__).parents[1]
_IMAGE_TAG = re.compile(r"(vllm/vllm-openai[\w-]*:v)[\d.]*\d")
_PATCH_LIST = re.compile(r"^\| Patch \|.*\n(\|.*\n)*", re.MULTILINE)


def patch_list() -> str:
    rows = ["| Patch | Where | What it does | vLLM | Without it |", "|---|---|---|---|---|"]
    for patch in PATCHES:
        versions = "all" if patch.versions == NAMES else ", ".join(patch.versions)
        cells = (f"`{patch.name}`", f"`{patch.module}`", patch.why, versions, patch.without)
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


def rewritten() -> dict[Path, str]:
    """The files that are written by hand but for one part, as they should be."""
    texts = {}
    for name in ("docker/Dockerfile", "docs/deployment.md", "docs/vllm.md"):
        text = _IMAGE_TAG.sub(rf"\g<1>{NEWEST.release}", (ROOT / name).read_text("utf-8"))
        texts[ROOT / name] = _PATCH_LIST.sub(lambda _: patch_list(), text)
    return texts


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
