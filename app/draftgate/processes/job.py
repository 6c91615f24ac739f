"""A Python module that runs to its end in a process group of its own."""

import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from draftgate.errors import DraftgateError
from draftgate.processes import log_files
from draftgate.processes.environment import for_child
from draftgate.processes.group import ProcessGroup


def run_module(
    words: list[str], env: Mapping[str, str], log: Path, tick: Callable[[], None] = lambda: None
) -> None:
    """Raises with the cause of a failure. `tick` is called while the module runs."""
    since, group = log_files.size(log), ProcessGroup()
    try:
        group.start([sys.executable, "-P", "-m", *words], for_child(env), log)
        while (status := group.exit_status) is None:
            time.sleep(0.1)
            tick()
    finally:
        group.stop(grace=5)
    if status < 0:
        raise DraftgateError(f"it got signal {-status}. The host may have run out of memory")
    if status:
        raise DraftgateError(log_files.root_cause(log, since) or f"it exited with status {status}")
