"""Tells the supervisor why one of an engine's processes failed, in values."""

import contextlib
import os
import re
import signal
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvloop
from pydantic import ValidationError

from draftgate.errors import ConfigError, DraftgateError
from draftgate.messages.failures import ECHOES, FILES, Failure, Kind, Part
from draftgate.messages.variables import FOLDER_VARIABLE

# Each is searched for in a traceback's frames, written as FILE:FUNCTION.
_IN_DRAFTER = re.compile(r"/vllm/(.*/spec_decode/|config/speculative\.py)")
_APART_FROM_DRAFTER = re.compile(
    r"/vllm/(envs\.py|utils/network_utils\.py|model_executor/model_loader/)"
    r"|:init_worker_distributed_environment"
)
_SHAPED_BY_DRAFTER = re.compile(
    r"/vllm/(v1/(worker|core)/|config/vllm\.py)|:_initialize_kv_caches|:run_busy_loop"
    r"|/draftgate/engine/(length|lookup|updates)/"
)
_LONGEST_CAUSE = 600


def report(kind: Kind, cause: str, **facts: Any) -> None:
    failure = Failure(cause=cause, time=time.time(), kind=kind, **facts)
    # A signal has a file of its own, which the errors of the shutdown do not replace.
    name = FILES.format("signal" if kind == "signal" else os.getpid())
    with contextlib.suppress(OSError, KeyError, ValueError):  # The supervisor then reads the log.
        Path(os.environ[FOLDER_VARIABLE], name).write_text(failure.model_dump_json(), "utf-8")


def report_error(error: BaseException) -> None:
    chain = list(_chain(error))
    codes = (frame.f_code for each in chain for frame, _ in traceback.walk_tb(each.__traceback__))
    frames = "\n".join(f"{code.co_filename}:{code.co_name}" for code in codes)
    report(
        _kind(error, cause := _cause(error)),
        cause,
        errno=next((each.errno for each in chain if isinstance(each, OSError)), None),
        drafter=_drafters_part(frames, cause),
    )


class SignalReportingLoop(uvloop.Loop):
    """vLLM's server takes SIGTERM and SIGINT for an order, and ends as if all were well."""

    def add_signal_handler(self, sig: int, callback: Any, *args: Any) -> None:  # type: ignore[override]
        def handle() -> None:
            if sig in (signal.SIGTERM, signal.SIGINT):
                report("signal", signal.Signals(sig).name)
            callback(*args)

        super().add_signal_handler(sig, handle)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _cause(error: BaseException) -> str:
    if isinstance(error, DraftgateError):
        return str(error)
    if isinstance(error, ValidationError):
        # Its own text repeats the whole input, which may hold a hub token.
        problems = (f"{'.'.join(map(str, e['loc']))} {e['msg']}".strip() for e in error.errors())
        return f"vLLM refused its {error.title}: {'; '.join(problems)}"
    return f"{type(error).__name__}: {error}"[:_LONGEST_CAUSE]


def _drafters_part(frames: str, cause: str) -> Part:
    if _IN_DRAFTER.search(frames):
        return "raised"
    if re.search(r"specul|\bdraft(?!gate)", cause, re.IGNORECASE) or ECHOES.search(cause):
        return "possible"
    is_shaped = _SHAPED_BY_DRAFTER.search(frames) and not _APART_FROM_DRAFTER.search(frames)
    return "possible" if is_shaped else "ruled_out"


def _kind(error: BaseException, cause: str) -> Kind:
    if isinstance(error, ConfigError):
        return "bad_config"
    if ECHOES.search(cause):
        return "echo"
    is_absent = type(error) is OSError or type(error).__name__.endswith("NotFoundError")
    if is_absent and not isinstance(error, ImportError):
        return "not_found"
    # vLLM raises a plain ValueError for a KV cache that does not fit.
    if "memory" in cause.lower():
        return "memory"
    return "refused" if isinstance(error, ValidationError) else "other"
