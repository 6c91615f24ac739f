"""An engine process: `python -m draftgate.engine LAUNCH.json`."""

import contextvars
import gc
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import uvloop

from draftgate.config.nodes import nodes_in
from draftgate.engine import cpu, failures, network
from draftgate.engine.patches import pydantic_errors
from draftgate.engine.patches.apply import apply
from draftgate.host import installed
from draftgate.messages.launch import Launch


class _Loop(failures.SignalReportingLoop):
    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """vLLM prepares media in threads, which must know whose request it is."""
        return super().run_in_executor(executor, contextvars.copy_context().run, func, *args)


def main(launch: Launch) -> int:
    # A service manager may send it to every process. vLLM's processes inherit this.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        installed.require_vllm()
        options = launch.options
        if nodes := nodes_in(options):
            network.choose_address(nodes.master_addr, os.environ)
        if installed.is_cpu_build():
            options = cpu.apply_defaults(options, os.environ, launch.cpu_share)
        apply("first_bad_item", pydantic_errors.fail_fast)
        # Collecting among the modules' objects would take a fifth of the import, and find nothing.
        gc.disable()
        # Only now: torch reads its thread settings when it is imported.
        from draftgate.engine.server import serve

        gc.freeze()
        gc.enable()
        if nodes and nodes.follows:
            from draftgate.engine.headless import follow

            follow(launch, options)
            os._exit(1)  # A clean exit could wait for workers that wait for the dead one.
        uvloop.run(serve(launch, options), loop_factory=_Loop)
    except Exception as error:
        traceback.print_exc()
        failures.report_error(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Launch.model_validate_json(Path(sys.argv[1]).read_bytes())))
