"""The parts of vLLM that differ between the supported versions: imports, and what can run."""

import importlib.util
from argparse import Namespace
from typing import Any

from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.launcher import serve_http, setup_server
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from draftgate.config.vllm.versions import NEWEST
from draftgate.errors import DraftgateError
from draftgate.messages.variables import INTERPRETER_VARIABLE, interpreter_requested

try:
    from vllm.entrypoints.common import cli_args
    from vllm.entrypoints.common.startup import cli_env_setup
except ImportError:  # 0.32
    from vllm.entrypoints.launchers import cli_args
    from vllm.entrypoints.serve.utils.api_utils import cli_env_setup

__all__ = ["build_app", "cli_args", "cli_env_setup", "init_app_state", "serve_http", "setup_server"]


def suffix_is_built_in() -> bool:
    from vllm.config import SpeculativeConfig

    return hasattr(SpeculativeConfig, "suffix_decoding_corpus_tokens")


def has_only_runner_v2() -> bool:
    from vllm.config import VllmConfig

    return not hasattr(VllmConfig, "_get_v1_model_runner_unsupported_features")


def _runs_without_triton() -> bool:
    """vLLM has a runner of that kind for CPUs other than x86."""
    return bool(current_platform.uses_standalone_cpu_model_runner())


def uvicorn_options(args: Namespace) -> dict[str, Any]:
    return {
        "host": args.host,
        "port": args.port,
        "log_level": "warning",
        "access_log": False,
        # The gateway closes idle connections first, so it never reuses one that is closing.
        "timeout_keep_alive": 3600,
    }


def require_method(method: str) -> None:
    if current_platform.is_cpu() and not HAS_TRITON:
        if method == "dspark":
            raise DraftgateError(_needs_triton("DSpark"))
        if has_only_runner_v2() and not _runs_without_triton():
            raise DraftgateError(_needs_triton("this version of vLLM"))
    if method == "suffix" and not (
        suffix_is_built_in() or importlib.util.find_spec("arctic_inference")
    ):
        raise DraftgateError(
            "on this version of vLLM the suffix method needs the arctic-inference package. "
            f"Install it, use vLLM {NEWEST.name}, or select ngram"
        )


def warnings() -> tuple[str, ...]:
    if current_platform.is_cpu() and interpreter_requested():
        return (
            f"{INTERPRETER_VARIABLE} is set: kernels run in Triton's interpreter, which is very "
            "slow and only good for tests",
        )
    return ()


def _needs_triton(what: str) -> str:
    return (
        f"{what} needs vLLM's Model Runner V2, whose Triton kernels cannot run at speed on this "
        "CPU build. Use a GPU or another drafter. To try it anyway, very slowly, set "
        f"{INTERPRETER_VARIABLE}=1 in the model's `env`, with Triton installed"
    )
