"""An engine process: `python -m draftgate.engine LAUNCH.json`."""

import contextlib
import gc
import os
import signal
import sys
import traceback
from pathlib import Path

import uvloop
from pydantic import ValidationError

from draftgate import installed
from draftgate.config.nodes import nodes_in
from draftgate.engine import cpu, validation
from draftgate.errors import ConfigError, DraftgateError
from draftgate.messages.launch import Launch, StartFailure


def main(launch: Launch) -> int:
    # A service manager may send it to every process. vLLM's processes inherit this.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        installed.require_vllm()
        options = launch.options
        if installed.is_cpu_build():
            options = cpu.apply_defaults(options, os.environ, launch.cpu_share)
        validation.fail_fast()
        # Collecting among the modules' objects would take a fifth of the import, and find nothing.
        gc.disable()
        # Only now: torch reads its thread settings when it is imported.
        from draftgate.engine.server import serve

        gc.freeze()
        gc.enable()
        if (nodes := nodes_in(options)) and nodes.follows:
            from draftgate.engine.follower import follow

            _report(launch, StartFailure(cause=follow(launch, options)))
            os._exit(1)  # A clean exit could wait for workers that wait for the dead one.
        uvloop.run(serve(launch, options))
    except Exception as error:
        traceback.print_exc()
        bad_config = isinstance(error, ConfigError)
        _report(launch, StartFailure(cause=_cause(error), bad_config=bad_config))
        return 1
    return 0


def _report(launch: Launch, failure: StartFailure) -> None:
    with contextlib.suppress(OSError):  # The supervisor then goes by the log.
        Path(launch.failure_file).write_text(failure.model_dump_json())


def _cause(error: Exception) -> str:
    if isinstance(error, DraftgateError):
        return str(error)
    if isinstance(error, ValidationError):
        # Its own text repeats the whole input, which may hold a hub token.
        problems = (f"{'.'.join(map(str, e['loc']))} {e['msg']}".strip() for e in error.errors())
        return f"vLLM refused its {error.title}: {'; '.join(problems)}"
    return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    sys.exit(main(Launch.model_validate_json(Path(sys.argv[1]).read_bytes())))
