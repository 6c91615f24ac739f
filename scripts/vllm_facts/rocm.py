"""ROCm's attention backends and what each one takes, asked of vLLM as if on each GPU."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args
from unittest import mock

import torch
from vllm import _aiter_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms.interface import DeviceCapability

from draftgate.config.vllm.facts import Trait
from scripts.vllm_facts.architectures import StandIns

# One of each generation that vLLM tells apart.
_GPUS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250")
_HEAD_SIZES = range(8, 1025, 8)
_PLAIN = {
    "dtype": torch.bfloat16,
    "kv_cache_dtype": "auto",
    "block_size": None,
    "has_sink": False,
    "use_sparse": False,
    "use_mm_prefix": False,
    "use_per_head_quant_scales": False,
    "device_capability": DeviceCapability(9, 4),
    "attn_type": "decoder",
}


def backends() -> dict[str, Any]:
    """In vLLM's order. Those that need a KV cache format of their own are left out."""
    config, found = VllmConfig(), {}
    with set_current_vllm_config(config):
        for mla in (False, True):
            with _as_on("gfx942", aiter_on=False) as rocm:
                unasked = rocm._get_backend_priorities(mla, False)
            offered = {gpu: _offered(gpu, mla) for gpu in _GPUS}
            for backend in offered["gfx942"]:
                with _as_on("gfx942", aiter_on=True):
                    takes = _takes(backend.get_class(), mla)
                if takes["head_sizes"]:
                    gpus = [gpu for gpu in _GPUS if backend in offered[gpu]]
                    found[backend.name] = takes | {
                        "mla": mla,
                        "opt_in": backend not in unasked,
                        "gpus": gpus if len(gpus) < len(_GPUS) else [],
                    }
    return found


def _offered(gpu: str, mla: bool) -> list[Any]:
    with _as_on(gpu, aiter_on=True) as rocm:
        return list(rocm._get_backend_priorities(mla, False))


def _takes(backend: Any, mla: bool) -> dict[str, Any]:
    def is_valid(**changes: Any) -> bool:
        usual = _PLAIN | {"use_mla": mla, "head_size": 576 if mla else 128}
        try:
            return not backend.validate_configuration(**usual | changes)
        except RuntimeError:
            return False  # Only the real AITER could say.

    sizes = [size for size in _HEAD_SIZES if is_valid(head_size=size)]
    is_open = sizes and sizes == list(range(sizes[0], _HEAD_SIZES.stop, _HEAD_SIZES.step))
    return {
        "head_sizes": sizes[:1] if is_open else sizes,
        "or_larger": bool(is_open),
        "dtypes": [str(dtype).removeprefix("torch.") for dtype in backend.supported_dtypes],
        "kv_cache_dtypes": list(backend.supported_kv_cache_dtypes),
        "traits": [trait for trait in get_args(Trait) if is_valid(**{trait: True})],
    }


@contextmanager
def _as_on(gpu: str, *, aiter_on: bool) -> Iterator[Any]:
    """With AITER installed, as it is beside every ROCm build."""
    # It would load a second build of the CPU's kernels, which torch does not survive.
    sys.modules.setdefault("vllm._C", mock.Mock())
    with mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(gcnArchName=gpu)):
        rocm = importlib.reload(importlib.import_module("vllm.platforms.rocm"))
    with (
        mock.patch.multiple(_aiter_ops, IS_AITER_FOUND=True, current_platform=mock.Mock()),
        mock.patch.object(_aiter_ops.rocm_aiter_ops, "_AITER_ENABLED", aiter_on),
        mock.patch.object(sys, "meta_path", [StandIns(("aiter",)), *sys.meta_path]),
    ):
        yield rocm
