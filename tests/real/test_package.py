"""The package, installed with pip outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.harness import COLD, ROOT, serve
from tests.tiny import ENGINE, checkpoint, greedy_text

pytestmark = pytest.mark.package


def run(*words):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def borrow_bytecode(site):
    """Compiling it all takes minutes. Python compiles again any file that differs from ours."""
    ours = Path(sysconfig.get_path("purelib"))
    for cache in ours.rglob("__pycache__"):
        theirs = site / cache.relative_to(ours)
        if theirs.parent.is_dir() and not theirs.exists():
            shutil.copytree(cache, theirs)


@pytest.mark.timeout(1800)
def test_the_wheel_and_the_git_url_install_and_serve(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, command = (tmp_path / "venv/bin" / name for name in ("pip", "draftgate"))
    target = str(checkpoint("target"))

    install = (pip, "install", "--quiet", "--no-compile")

    run(*install, wheel)
    assert "Qwen/Qwen3-8B" in run(command, "recipes")
    refused = subprocess.run([command, "serve", target], capture_output=True, text=True)
    assert (refused.returncode, "`cpu` extra" in refused.stderr) == (1, True)

    # pip chooses the packages, and uv puts them in place, which takes pip minutes.
    report = json.loads(run(*install, "--dry-run", "--report", "-", f"{wheel}[cpu]"))
    chosen = {item["metadata"]["name"].lower(): item for item in report["install"]}
    pins = [
        f"{name}=={item['metadata']['version']}" for name, item in chosen.items() if name != "torch"
    ]
    pins.append(f"torch @ {chosen['torch']['download_info']['url']}")  # Only pip knows where.
    run(
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--no-deps",
        "--prefix",
        tmp_path / "venv",
        *pins,
    )
    config = {"models": {"m": {"model": target, "drafter": "ngram", "engine": ENGINE}}}
    borrow_bytecode(next(tmp_path.glob("venv/lib/*/site-packages")))
    env = {"PYTHONDONTWRITEBYTECODE": "", **COLD}
    with serve(config, command=(command, "serve"), env=env) as gateway:
        assert gateway.http.get("/").is_success
        assert gateway.text("a", 60) == greedy_text("a", 60)

    run(pip, "uninstall", "--quiet", "--yes", "draftgate")
    users_own = run(pip, "freeze")
    run(*install, wheel)
    assert run(pip, "freeze", "--exclude", "draftgate") == users_own

    # The URL gives what was last committed, so only that it installs and runs is checked.
    run(pip, "uninstall", "--quiet", "--yes", "draftgate")
    run(*install, "--no-deps", f"draftgate[cpu] @ git+file://localhost{ROOT}")
    assert "Qwen/Qwen3-8B" in run(command, "recipes")
