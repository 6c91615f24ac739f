"""A node's share of the workers, run as `vllm serve --headless` runs them."""

from typing import Any

from vllm.entrypoints.cli.serve import run_headless
from vllm.logger import configure_logging_from_args

from draftgate.engine import compat, support
from draftgate.engine.lengths import LengthControl
from draftgate.engine.options import arguments_for
from draftgate.messages.launch import WORKER_DIED, Launch


def follow(launch: Launch, options: dict[str, Any]) -> str:
    """Returns, with the cause, only when they can work no more."""
    compat.cli_env_setup()
    args = arguments_for(launch, options)
    configure_logging_from_args(args)
    support.require_method(launch.speculation.method if launch.speculation else "")
    # The workers need the same lengths and graph sizes as the leader's.
    LengthControl(launch).prepare(args)
    args.api_server_count = 0
    try:
        run_headless(args)
    except SystemExit:
        return "the engine got SIGTERM or SIGINT, and not from draftgate. Find what sends it"
    return WORKER_DIED
