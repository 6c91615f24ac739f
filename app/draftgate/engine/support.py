"""Whether the installed vLLM can run a method at speed on this host."""

import importlib.util

from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from draftgate.engine import compat, hooks
from draftgate.errors import DraftgateError
from draftgate.messages.launch import INTERPRETER_VARIABLE


def require_method(method: str) -> None:
    if current_platform.is_cpu() and not HAS_TRITON:
        if method == "dspark":
            raise DraftgateError(_needs_triton("DSpark"))
        if compat.has_only_runner_v2():
            raise DraftgateError(_needs_triton("this version of vLLM"))
    if method == "suffix" and not (
        compat.suffix_is_built_in() or importlib.util.find_spec("arctic_inference")
    ):
        raise DraftgateError(
            "on this version of vLLM the suffix method needs the arctic-inference package. "
            "Install it, use vLLM 0.35, or select ngram"
        )


def warnings() -> tuple[str, ...]:
    if current_platform.is_cpu() and hooks.interpreter_requested():
        return (
            f"{INTERPRETER_VARIABLE} is set: kernels run in Triton's interpreter, which is very "
            "slow and only good for tests",
        )
    return ()


def _needs_triton(what: str) -> str:
    return (
        f"{what} needs vLLM's Model Runner V2, whose Triton kernels cannot run at speed on this "
        "CPU build. Use a GPU or another drafter. To try it anyway, very slowly, set "
        f"{INTERPRETER_VARIABLE}=1 in the model's `env`"
    )
