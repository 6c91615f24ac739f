"""Settings that make vLLM's CPU build quick. The user's own always win."""

from collections.abc import MutableMapping
from typing import Any

import psutil

from draftgate import host
from draftgate.engine import forking, uncompiled

_KV_CACHE_BYTES = 4 * 2**30
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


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
            environ.setdefault("OMP_NUM_THREADS", str(max(1, host.usable_cores() // engines)))
            # ngram's numba would otherwise reset torch to a thread for every logical CPU.
            environ.setdefault("NUMBA_NUM_THREADS", environ["OMP_NUM_THREADS"].split(",")[0])
            # Spinning threads gain little, and collapse as soon as anything else wants a core.
            environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
            environ.setdefault(forking.METHOD, "fork")
    if not options.keys() & {"compilation_config", "optimization_level"}:
        # Compiling adds minutes to every start.
        defaults["enforce_eager"] = True
    if str((defaults | options).get("enforce_eager")).lower() == "true":
        environ.setdefault(uncompiled.SWITCH, "1")
    sized = options.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}
    if not sized and not environ.get("VLLM_CPU_KVCACHE_SPACE"):
        # Otherwise vLLM asks for nine tenths of the host's memory.
        free = psutil.virtual_memory().available
        defaults["kv_cache_memory_bytes"] = min(_KV_CACHE_BYTES, free // (4 * engines))
        defaults["max_model_len"] = -1  # The longest context that fits in it.
    if "quantization" not in options and host.emulates_bfloat16():
        defaults["dtype"] = "float32"
    return defaults | options
