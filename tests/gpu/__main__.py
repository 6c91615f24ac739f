"""`make test-gpu`: the tests that matter on a GPU, on the vLLM that is installed.

Other arguments go to pytest.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = (
    "test_answers.py",
    "test_continuation.py",
    "test_drafters.py",
    "test_supervision.py",
    "test_train.py",
    "test_updates.py",
)
"""Others import what the image lacks. A test here is selected by the mark `gpu`."""
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"


def obstacle():
    """Why it cannot run here, with the remedy."""
    if not all(map(importlib.util.find_spec, ("draftgate", "pytest", "pytest_timeout"))):
        return 'this Python lacks draftgate or pytest. Run `pip install ".[train,test]"` first'
    from draftgate.host import installed

    if not installed.vllm_version():
        return "there is no vLLM, and so no GPU to test. Run it where vLLM's GPU build is installed"
    if installed.is_cpu_build():
        return f"vLLM {installed.vllm_version()} is a CPU build, and uses no GPU. Run `make test`"
    count = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    if count.returncode or not int(count.stdout.split()[-1]):
        return (
            "torch finds no GPU. Give a container `--device /dev/kfd --device /dev/dri` or `--gpus`"
        )
    return None


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--rehearse", action="store_true", help="On the CPU: the newest vLLM's rig, with no graphs."
    )
    args, others = parser.parse_known_args()
    if not args.rehearse and (reason := obstacle()):
        return f"make test-gpu: {reason}."
    env = os.environ | {"TEST_GPU": "rehearsal" if args.rehearse else "real"}
    # Only these plugins, since vLLM's images hold others.
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    plugins = ("-p", "pytest_timeout", "-p", "tests.gpu.report", "-p", "no:cacheprovider")
    files = (f"tests/real/{file}" for file in FILES)
    options = ("-m", "gpu", "--timeout=3600", "-W", "ignore::pytest.PytestConfigWarning")
    with tempfile.TemporaryDirectory(prefix="draftgate-test-") as folder:
        env.setdefault("TEST_CHECKPOINTS", folder)  # The image's copy of the tests is read-only.
        command = [sys.executable, "-m", "pytest", *plugins, *options, *files, *others]
        return subprocess.run(command, cwd=ROOT, env=env).returncode


if __name__ == "__main__":
    sys.exit(main())
