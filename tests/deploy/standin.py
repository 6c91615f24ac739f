"""Builds docker/Dockerfile with buildah, on a stand-in for vLLM's image.

The stand-in is Debian's minimal system with this environment's packages, CPU vLLM among them.
Those are links into a read-only mount, since each layer with their gigabytes would take minutes.
"""

import json
import os
import shutil
import ssl
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pytest

from .tools import ROOT, Failed, run

PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
SUITES = {"python3.11": "bookworm", "python3.13": "trixie"}
SITE = f"/usr/local/lib/{PYTHON}/dist-packages"
BASE, IMAGE = "localhost/vllm-stand-in", "localhost/draftgate"
MOUNTED = Path("/opt/base-packages")
MOUNT = f"--volume={sysconfig.get_path('purelib')}:{MOUNTED}:ro"
# Ours, what Debian supplies, and two large packages that vLLM runs without.
LEFT_OUT = ["*draftgate*", "playwright*", "triton*", "pip", "pip-*"]
# The image has to add these itself.
LEFT_OUT += [
    "speculators*",
    "hs_connectors*",
    "datasets*",
    "pytest*",
    "_pytest",
    "py.py",
    "__pycache__",
]


@dataclass
class Buildah:
    folder: Path
    driver: str = "overlay"

    @property
    def command(self):
        storage = [f"--root={self.folder}/root", f"--runroot={self.folder}/run"]
        return ["buildah", *storage, f"--storage-driver={self.driver}"]

    @property
    def env(self):
        # A chroot needs no container runtime and no namespaces.
        return {"BUILDAH_ISOLATION": "chroot", "TMPDIR": str(self.folder)}

    def __call__(self, *arguments):
        return run(*self.command, *arguments, env=self.env, timeout=900).strip()

    def config(self, image):
        return json.loads(self("inspect", "--type=image", image))["Docker"]["config"]


def open_store(folder):
    """With overlay where it mounts: vfs copies every layer whole."""
    buildah = Buildah(folder / "overlay")
    buildah.folder.mkdir()
    try:
        buildah("mount", buildah("from", "scratch"))
    except Failed:
        buildah = Buildah(folder / "vfs", "vfs")
        buildah.folder.mkdir()
    return buildah


def build_base(buildah):
    if PYTHON not in SUITES:
        pytest.fail(f"no Debian release has {PYTHON}: use one of {', '.join(SUITES)}")
    container = buildah("from", "scratch")
    root = Path(buildah("mount", container))
    system = buildah.folder / "system"
    packages = "--include=python3,python3-pip,libnuma1,libgomp1"
    run("mmdebstrap", "--variant=apt", packages, SUITES[PYTHON], system, timeout=900)
    run("cp", "--archive", f"{system}/.", root)
    shutil.rmtree(system)
    # vLLM's images let pip install into the system, and so must this.
    (root / "usr/lib" / PYTHON / "EXTERNALLY-MANAGED").unlink()
    # pip must reach the index as it does on this machine.
    shutil.copyfile(ssl.get_default_verify_paths().cafile, root / "etc/pip-ca.pem")
    index = os.environ.get("PIP_INDEX_URL")
    (root / "etc/pip.conf").write_text(
        "[global]\ncert = /etc/pip-ca.pem\n" + (f"index-url = {index}\n" if index else "")
    )

    site, ours = root / SITE[1:], Path(sysconfig.get_path("purelib"))
    site.mkdir(parents=True, exist_ok=True)
    for entry in ours.iterdir():
        if not any(map(entry.match, LEFT_OUT)):
            (site / entry.name).symlink_to(MOUNTED / entry.name)

    # As in vLLM's CPU image, PATH has a folder that only root may enter.
    path = "PATH=/root/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    buildah("config", "--env", path, "--entrypoint", '["vllm", "serve"]', container)
    buildah("commit", "--format=docker", "--disable-compression", "--rm", container, BASE)


def build_image(buildah):
    arguments = ["--format=docker", "--pull-never", MOUNT, f"--build-arg=BASE_IMAGE={BASE}"]
    buildah("build", *arguments, "--file", ROOT / "docker/Dockerfile", "--tag", IMAGE, ROOT)
