"""Whether this process can open AMD's GPU devices. ROCm itself says only that it found no GPU."""

import os
import stat
from pathlib import Path

_READ_WRITE = stat.S_IRGRP | stat.S_IWGRP


def device_problem(dev: Path = Path("/dev")) -> str | None:
    """What keeps ROCm from the GPUs, and the flag or group that cures it; None if nothing does."""
    kfd, dri = dev / "kfd", dev / "dri"
    # WSL has neither: there ROCm reaches the GPU through dxg.
    if (dev / "dxg").exists() and not kfd.exists():
        return None
    renderers = sorted(dri.glob("renderD*"))
    if not kfd.exists() or not renderers:
        absent = dri / "renderD*" if kfd.exists() else kfd
        return (
            f"this is a ROCm build of vLLM, but {absent} is missing. With Docker, add "
            "`--device /dev/kfd --device /dev/dri`; on Kubernetes, request `amd.com/gpu`; "
            "on the host, load the amdgpu driver"
        )
    closed = [] if _opens(kfd) else [kfd]
    # One is enough: a container is often allowed only some of the host's GPUs.
    if not any(map(_opens, renderers)):
        closed += renderers
    return _remedy(closed) if closed else None


def _opens(device: Path) -> bool:
    # `os.access` reads the mode alone, while a container's device rules act on open.
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError:
        return False
    return True


def _remedy(closed: list[Path]) -> str:
    problem = f"user {os.geteuid()} cannot open {closed[0]}"
    nodes = [device.stat() for device in closed if device.exists()]
    helpful = {node.st_gid for node in nodes if node.st_mode & _READ_WRITE == _READ_WRITE}
    # By number, since a name means another group in the image than on the host.
    if groups := sorted(helpful - {os.getegid(), *os.getgroups()}):
        flags = " ".join(f"--group-add {group}" for group in groups)
        return (
            f"{problem} without joining its group. With Docker, add `{flags}`; with the Helm "
            f"chart, set `deviceGroups: {groups}`; on the host, run "
            f"`sudo usermod -aG {','.join(map(str, groups))} $USER` and log in again"
        )
    return (
        f"{problem}, and joining its group would not help. With Docker, pass it with "
        "`--device /dev/kfd --device /dev/dri`, not as a volume; with rootless Podman, add "
        "`--group-add keep-groups`; on the host, give the device mode 0660 and the group `render`"
    )
