"""Lets vLLM's Model Runner V2 run on a CPU, by interpreting its Triton kernels. It is slow."""

import importlib
import os

from draftgate.errors import DraftgateError


def enable() -> None:
    """Call this in every engine process, before vLLM is imported.

    Once vLLM finds Triton usable it chooses Model Runner V2 by itself, unless
    `VLLM_USE_V2_MODEL_RUNNER=0` or a feature that only V1 has says otherwise.
    """
    os.environ["TRITON_INTERPRET"] = "1"  # read as each kernel is defined
    try:
        registry = importlib.import_module("triton.backends")
    except ImportError as error:
        raise DraftgateError(
            f"DRAFTGATE_TRITON_INTERPRETER=1 needs Triton, which cannot be imported ({error}). "
            "Install it with `pip install triton`, or unset the variable."
        ) from error
    registry.backends.setdefault("cpu", registry.Backend(compiler=None, driver=_Driver))


class _Driver:
    """vLLM asks only whether a CPU backend exists: the interpreter itself needs no driver."""

    @staticmethod
    def is_active() -> bool:
        return True
