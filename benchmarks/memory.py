"""A process's peak resident memory, as Linux records it. Sampling would miss a short peak."""

import re
from pathlib import Path


def reset_peak(pid: int) -> None:
    """Down to what it holds now."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak_megabytes(pid: int) -> float:
    [kibibytes] = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6
