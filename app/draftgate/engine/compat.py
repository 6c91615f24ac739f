"""How the supported versions of vLLM differ in their imports and their features."""

from argparse import Namespace
from typing import Any

from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.launcher import serve_http, setup_server

from draftgate.engine.readings import verified_counts as verified_counts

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


def uvicorn_options(args: Namespace) -> dict[str, Any]:
    return {
        "host": args.host,
        "port": args.port,
        "log_level": "warning",
        "access_log": False,
        # The gateway closes idle connections first, so it never reuses one that is closing.
        "timeout_keep_alive": 3600,
    }
