"""On a CPU, an engine imports vLLM once, where vLLM itself would in each of three interpreters.

vLLM starts fresh ones to keep a GPU's driver out of the parent, and a CPU has no such driver.
"""

import os
import signal
import socket
from pathlib import Path

import psutil

METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


def requested() -> bool:
    """Ask before vLLM makes its config: its CPU platform overwrites the variable."""
    return os.environ.get(METHOD) == "fork"


def inspect_models_in_place() -> None:
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def fork_engine_core(listener: socket.socket, *, multimodal: bool) -> None:
    """Call it between making vLLM's config and starting its engine."""
    # Preparing images starts OpenMP's threads here, and a forked child would wait for them.
    if multimodal or not _preloads_are_loaded():
        return
    os.environ[METHOD] = "fork"

    def let_go() -> None:
        listener.close()
        signal.set_wakeup_fd(-1)  # Or the child's signals would reach this process's event loop.

    os.register_at_fork(after_in_child=let_go)


def _preloads_are_loaded() -> bool:
    """vLLM adds libraries such as tcmalloc to LD_PRELOAD, which only a new interpreter heeds."""
    wanted = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    loaded = {region.path for region in psutil.Process().memory_maps()}
    return all(str(Path(library).resolve()) in loaded for library in wanted)
