"""The hardware and software that a run is made on, found without importing torch."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
from pydantic import BaseModel

import draftgate

_PACKAGES = ("torch", "triton", "transformers", "amd-aiter", "flashinfer-python")


class Hardware(BaseModel):
    """Stored in `results.json`: add a field only with a default."""

    cpu: str
    cores: int
    memory_bytes: int
    gpus: list[str]


def describe(root: Path = Path("/")) -> Hardware:
    cpu = _value(root / "proc/cpuinfo", "model name", ":")
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return Hardware(
        cpu=cpu or platform.machine(),
        cores=len(usable) or os.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        gpus=[f"{name} ({arch})" for name, arch in _amd_gpus(root)] or _nvidia_gpus(),
    )


def software() -> dict[str, str]:
    """All but vLLM's version, which the engine reports."""
    versions = {"draftgate": draftgate.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {**versions, "system": f"{platform.system()} {platform.release()}"}


def amd_architecture(root: Path = Path("/")) -> str | None:
    """Of the first AMD GPU that this process was given, such as gfx942."""
    return next((architecture for _, architecture in _amd_gpus(root)), None)


def _amd_gpus(root: Path) -> list[tuple[str, str]]:
    names = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        minor = _value(node, "drm_render_minor", " ")
        # CPUs are nodes too, and a container sees the nodes of GPUs that it was not given.
        if (root / f"dev/dri/renderD{minor}").exists():
            target = int(_value(node, "gfx_target_version", " ") or 0)
            architecture = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
            product = _text(root / f"sys/class/drm/renderD{minor}/device/product_name").strip()
            names.append((product or "AMD GPU", architecture))
    return names


def _nvidia_gpus() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in listed.stdout.splitlines() if line.strip()]


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _value(path: Path, key: str, separator: str) -> str | None:
    pairs = (line.partition(separator) for line in _text(path).splitlines())
    return next((value.strip() for name, _, value in pairs if name.strip() == key), None)
