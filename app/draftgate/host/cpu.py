"""What this host's CPU offers, found without importing torch."""

import math
import os
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Physical cores that this process may use, within its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


def emulates_bfloat16() -> bool:
    try:
        return "bf16" not in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
