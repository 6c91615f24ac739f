"""A Python module that runs to its end in a process group of its own."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from draftgate.config.keys import KEY_VARIABLES
from draftgate.errors import DraftgateError
from draftgate.supervisor import logs
from draftgate.supervisor.group import ProcessGroup


def run_module(
    words: list[str], env: Mapping[str, str], log: Path, tick: Callable[[], None] = lambda: None
) -> None:
    """Raises with the cause of a failure. `tick` is called while the module runs."""
    inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    since, group = logs.size(log), ProcessGroup()
    try:
        group.start([sys.executable, "-P", "-m", *words], quiet | inherited | dict(env), log)
        while (status := group.exit_status) is None:
            time.sleep(0.1)
            tick()
    finally:
        group.stop(grace=5)
    if status < 0:
        raise DraftgateError(f"it got signal {-status}. The host may have run out of memory")
    if status:
        raise DraftgateError(logs.root_cause(log, since) or f"it exited with status {status}")
