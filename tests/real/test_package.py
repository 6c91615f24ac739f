"""The package, installed with pip outside the checkout."""

import json
import subprocess
import sys

import pytest

from tests.harness import COLD, ROOT, serve
from tests.tiny import ENGINE, checkpoint, greedy_text

pytestmark = pytest.mark.package


def run(*words):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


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
    chosen = {item["metadata"]["name"].lower(): item["metadata"] for item in report["install"]}
    pins = [f"{name}=={package['version']}" for name, package in chosen.items() if name != "torch"]
    run(*install, "--no-deps", f"torch=={chosen['torch']['version']}")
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
    # Compiling all of torch and vLLM takes minutes, so the start compiles the part that it needs.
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
