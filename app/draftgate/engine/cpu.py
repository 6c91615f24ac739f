"""Settings that make vLLM's CPU build quick. The user's own always win."""

import functools
import os
import signal
import socket
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import psutil

from draftgate.engine.patches.apply import apply
from draftgate.engine.patches.v032 import sampler
from draftgate.host import cpu

METHOD = "VLLM_WORKER_MULTIPROC_METHOD"

_KV_CACHE_BYTES = 4 * 2**30
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


def forks() -> bool:
    """Ask before vLLM makes its config: its CPU platform overwrites the variable."""
    return os.environ.get(METHOD) == "fork"


def inspect_models_in_place() -> None:
    """vLLM starts fresh interpreters to keep a GPU's driver out of the parent. A CPU has none."""

    def change() -> None:
        from vllm.model_executor.models import registry

        in_place = functools.wraps(registry._run_in_subprocess)(lambda inspect: inspect())
        registry._run_in_subprocess = in_place

    apply("inspect_in_place", change)


def fork_engine_core(listener: socket.socket, multimodal: bool) -> bool:
    """Call it between making vLLM's config and starting its engine."""
    # Preparing images starts OpenMP's threads here, and a forked child would wait for them.
    if multimodal or not _preloads_are_loaded():
        return False
    os.environ[METHOD] = "fork"

    def let_go() -> None:
        listener.close()
        signal.set_wakeup_fd(-1)  # Or the child's signals would reach this process's event loop.

    os.register_at_fork(after_in_child=let_go)
    return True


def _preloads_are_loaded() -> bool:
    """vLLM adds libraries such as tcmalloc to LD_PRELOAD, which only a new interpreter heeds."""
    wanted = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    loaded = {region.path for region in psutil.Process().memory_maps()}
    return all(str(Path(library).resolve()) in loaded for library in wanted)


def apply_defaults(
    options: dict[str, Any], environ: MutableMapping[str, str], engines: int
) -> dict[str, Any]:
    """The options with defaults added. Sets `environ`, so call it before torch is imported."""
    defaults: dict[str, Any] = {}
    parallel = any(str(options.get(size, 1)) != "1" for size in _PARALLEL_SIZES)
    if not parallel and options.get("distributed_executor_backend", "uni") == "uni":
        # A separate worker process spins while it waits, which halves a small host's speed.
        defaults["distributed_executor_backend"] = "uni"
        environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        if environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
            environ.setdefault("OMP_NUM_THREADS", str(max(1, cpu.usable_cores() // engines)))
            # ngram's numba would otherwise reset torch to a thread for every logical CPU.
            environ.setdefault("NUMBA_NUM_THREADS", environ["OMP_NUM_THREADS"].split(",")[0])
            # Spinning threads gain little, and collapse as soon as anything else wants a core.
            environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
            environ.setdefault(METHOD, "fork")
    if not options.keys() & {"compilation_config", "optimization_level"}:
        # Compiling adds minutes to every start.
        defaults["enforce_eager"] = True
    if str((defaults | options).get("enforce_eager")).lower() == "true":
        # Or vLLM's helpers would still build C++ on first use, while every request waits.
        environ.setdefault(sampler.UNCOMPILED, "1")
    sized = options.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}
    if not sized and not environ.get("VLLM_CPU_KVCACHE_SPACE"):
        # Otherwise vLLM asks for nine tenths of the host's memory.
        free = psutil.virtual_memory().available
        defaults["kv_cache_memory_bytes"] = min(_KV_CACHE_BYTES, free // (4 * engines))
        defaults["max_model_len"] = -1  # The longest context that fits in it.
    if "quantization" not in options and cpu.emulates_bfloat16():
        defaults["dtype"] = "float32"
    return defaults | options
