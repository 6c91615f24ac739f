"""An engine process: `python -m draftgate.engine LAUNCH.json`."""

import gc
import os
import signal
import sys
import traceback
from pathlib import Path

import uvloop

from draftgate.config.nodes import nodes_in
from draftgate.engine import cpu, failures
from draftgate.engine.patches import pydantic_errors
from draftgate.engine.patches.apply import apply
from draftgate.host import installed
from draftgate.messages.launch import Launch


def main(launch: Launch) -> int:
    # A service manager may send it to every process. vLLM's processes inherit this.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        installed.require_vllm()
        options = launch.options
        if installed.is_cpu_build():
            options = cpu.apply_defaults(options, os.environ, launch.cpu_share)
        apply("first_bad_item", pydantic_errors.fail_fast)
        # Collecting among the modules' objects would take a fifth of the import, and find nothing.
        gc.disable()
        # Only now: torch reads its thread settings when it is imported.
        from draftgate.engine.server import serve

        gc.freeze()
        gc.enable()
        if (nodes := nodes_in(options)) and nodes.follows:
            from draftgate.engine.headless import follow

            follow(launch, options)
            os._exit(1)  # A clean exit could wait for workers that wait for the dead one.
        uvloop.run(serve(launch, options), loop_factory=failures.SignalReportingLoop)
    except Exception as error:
        traceback.print_exc()
        failures.report_error(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Launch.model_validate_json(Path(sys.argv[1]).read_bytes())))
