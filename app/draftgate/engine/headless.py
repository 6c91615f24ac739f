"""A node's share of the workers, run as `vllm serve --headless` runs them."""

from typing import Any

from vllm.entrypoints.cli.serve import run_headless
from vllm.logger import configure_logging_from_args

from draftgate.engine import failures, vllm_api
from draftgate.engine.length.control import LengthControl
from draftgate.engine.options import arguments_for
from draftgate.messages.launch import Launch


def follow(launch: Launch, options: dict[str, Any]) -> None:
    """Returns only when they can work no more, and reports why."""
    vllm_api.cli_env_setup()
    args = arguments_for(launch, options)
    configure_logging_from_args(args)
    vllm_api.require_method(launch.speculation.method if launch.speculation else "")
    # The workers need the same lengths and graph sizes as the leader's.
    LengthControl(launch).prepare(args)
    args.api_server_count = 0
    try:
        run_headless(args)
    except SystemExit:
        failures.report("signal", "SIGTERM or SIGINT")
    else:
        died = "a worker of vLLM's died (if nobody killed it, the host ran out of memory)"
        failures.report("echo", died)
