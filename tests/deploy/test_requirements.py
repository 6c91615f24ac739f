"""draftgate's requirements, put through uv's resolver beside vLLM's."""

import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from draftgate.config.vllm.versions import NEWEST, OLDEST, SUPPORTED

from .tools import ROOT, run

pytestmark = pytest.mark.deploy

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = PROJECT["dependencies"]
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
# Each version with one Python: the oldest of both together, and the newest, as in the ROCm image.
PAIRS = [
    (OLDEST.release, "3.11"),
    *((v.release, "3.12") for v in SUPPORTED[1:-1]),
    (NEWEST.release, "3.14"),
]


def resolve(requirements, python, *options):
    output = run(
        sys.executable,
        *("-m", "uv", "pip", "compile", "-", "--no-config", "--no-header", "--no-annotate"),
        *(f"--python-version={python}", "--python-platform=x86_64-manylinux_2_35", *options),
        input="\n".join(requirements),
        timeout=600,
    )
    return dict(line.split("==") for line in output.split())


def alone_and_beside(vllm, python):
    alone = resolve([f"vllm=={vllm}"], python)
    pins = [f"{name}=={version}" for name, version in alone.items()]
    return alone, resolve([*pins, *OURS, *PROJECT["optional-dependencies"]["train"]], python)


@pytest.fixture(scope="module")
def resolutions():
    """All at once, since the time goes on waiting for the index."""
    with ThreadPoolExecutor(len(PAIRS)) as pool:
        return {pair: pool.submit(alone_and_beside, *pair) for pair in PAIRS}


@pytest.mark.parametrize(("release", "python"), PAIRS)
def test_adding_draftgate_with_its_train_extra_moves_none_of_vllms_packages(
    resolutions, release, python
):
    alone, beside = resolutions[release, python].result()
    assert alone.items() <= beside.items()


@pytest.mark.parametrize("python", PYTHONS)
def test_draftgate_installs_from_wheels_and_brings_no_vllm_or_torch(python):
    resolved = resolve(OURS, python, "--only-binary=:all:")
    there = {"python_version": python}
    needed = [r for r in map(Requirement, OURS) if not r.marker or r.marker.evaluate(there)]
    assert {canonicalize_name(requirement.name) for requirement in needed} <= set(resolved)
    assert not {"vllm", "torch"} & set(resolved)
