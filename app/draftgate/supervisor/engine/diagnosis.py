"""Why an engine failed, who is to blame, and what to try. This is decided nowhere else.

It goes by values: the exit status, and the reports that the engine's processes leave. Their output
is read only where none could leave one, as on a full disk.
"""

import contextlib
import errno
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from draftgate.config.schema import NONE
from draftgate.drafters.findings import UNREAD, Finding
from draftgate.errors import DraftgateError
from draftgate.host.shortages import exhausted
from draftgate.messages.failures import FILES, Failure
from draftgate.processes import log_files
from draftgate.supervisor.setup import Choice, Setup

_DISK = "Make room, or make it writable. An engine writes to TMPDIR, /dev/shm and its caches"
_REMEDIES = {
    errno.ENOSPC: _DISK,
    errno.EDQUOT: _DISK,
    errno.EROFS: _DISK,
    errno.EMFILE: "Raise the limit on open files: `ulimit -n`, or fs.file-max",
}
# Libraries in C++ and Rust give the error's words and not its number. tempfile has its own.
_WORDS = {os.strerror(number): number for number in _REMEDIES} | {
    "No usable temporary directory": errno.ENOSPC
}
_LAUNCH_REMEDY = "It needs a writable TMPDIR with room, and a few more processes and open files"
_SIGNALLED = "the engine got SIGTERM or SIGINT, and not from draftgate. Find what sends it"
_CORE_DIED = "vLLM's EngineCore died (if nobody killed it, the host ran out of memory)"


@dataclass(frozen=True)
class Fault:
    reason: Literal["crash", "stall"]
    cause: str
    bad_config: bool = False
    by_host: bool = False
    """The host lacks something, such as disk space, so neither model nor drafter is to blame."""
    report: Failure | None = None


class StartError(DraftgateError):
    def __init__(self, fault: Fault, engine_log: Path | None, advice: str | None = None) -> None:
        lines = [fault.cause, advice, f"Engine log: {engine_log}" if engine_log else None]
        super().__init__("\n  ".join(filter(None, lines)))
        self.fault, self.engine_log = fault, engine_log
        self.exit_status = 2 if fault.bad_config else 1


@dataclass(frozen=True)
class Incident:
    summary: str
    error: StartError
    time: float = field(default_factory=time.time)


def reports_in(folder: Path, since: float) -> list[Failure]:
    """The latest first. A signal counts however long the engine has drained since."""
    reports = []
    with contextlib.suppress(OSError):
        for file in folder.glob(FILES.format("*")):
            with contextlib.suppress(OSError, ValueError):
                reports.append(Failure.model_validate_json(file.read_bytes()))
    recent = (report for report in reports if report.time >= since or report.kind == "signal")
    return sorted(recent, key=lambda report: -report.time)


def ended(status: int, reports: Sequence[Failure], output: list[str]) -> Fault:
    """vLLM's server ends with status 0 both on a signal and when EngineCore has died."""
    if any(report.kind == "signal" for report in reports):
        return Fault("crash", _SIGNALLED)
    if status < 0:
        name = next((known.name for known in signal.Signals if known == -status), "unnamed")
        hint = " (if nobody sent it, the host ran out of memory)" * (status == -signal.SIGKILL)
        return Fault("crash", f"the engine got signal {-status}, {name}{hint}")
    if report := next((report for report in reports if report.kind != "echo"), None):
        return _crash(report.cause, report)
    silent = f"the engine exited with status {status}" if status else _CORE_DIED
    return _crash(log_files.cause_in(output) or (reports[0].cause if reports else silent), None)


def stalled(timeout: float) -> Fault:
    return Fault("stall", f"no progress within stall_timeout ({timeout:g} s)")


def too_late(timeout: float, download: str | None) -> Fault:
    late = f"not ready within start_timeout ({timeout:g} s)"
    if download:
        remedy = "Raise it, or fetch the model first with `hf download`. Finished files are kept"
        return Fault("stall", f"{late}: it was still {download}. {remedy}")
    return Fault("stall", f"{late}. Raise it if that is short")


def unusable(error: BaseException) -> Fault:
    """It runs, but failed its first requests."""
    return _crash(str(error) or repr(error), None)


def not_launched(error: OSError) -> Fault:
    remedy = _host_remedy(error.errno, str(error)) or _LAUNCH_REMEDY
    return Fault("crash", f"cannot launch it: {error}. {remedy}", by_host=True)


def with_hosts_part(
    fault: Fault, folder: Path, was_removed: bool, unreachable: Exception | None
) -> Fault:
    """Blames the host for a failed start, if it did something that would explain it."""
    if fault.bad_config or fault.by_host:
        return fault
    if was_removed:
        trouble = f"{folder} was removed while it loaded. Exempt draftgate-* from the tidy-up"
    elif exhausted(unreachable):
        trouble = f"{unreachable}. {_REMEDIES[errno.EMFILE]}"
    else:
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(bytes(2**12))
            return fault
        except OSError as error:
            trouble = f"{folder} cannot be written: {error.strerror}. {_LAUNCH_REMEDY}"
    return replace(fault, cause=f"{fault.cause}. {trouble}", by_host=True)


def in_service(error: StartError, drafter: str) -> Incident:
    did = "stopped making progress" if error.fault.reason == "stall" else "crashed"
    return Incident(f"The engine {did} while serving {_with(drafter)}.", error)


def at_start(error: StartError, setup: Setup) -> Incident:
    target, choice, doubts = (
        setup.resolved.model.model,
        setup.choice,
        setup.resolved.target_findings,
    )
    advice = _advice(error.fault, target, choice, [*doubts, *choice.plan.findings])
    advised = StartError(error.fault, error.engine_log, advice)
    return Incident(f"The engine could not start {_with(choice.drafter)}.", advised)


def _crash(cause: str, report: Failure | None) -> Fault:
    if report and report.kind == "bad_config":
        return Fault("crash", cause, bad_config=True, report=report)
    if remedy := _host_remedy(report.errno if report else None, cause):
        return Fault("crash", f"{cause}. {remedy}", by_host=True, report=report)
    return Fault("crash", cause, report=report)


def _host_remedy(number: int | None, cause: str) -> str | None:
    if number not in _REMEDIES:
        number = next((number for words, number in _WORDS.items() if words in cause), None)
    return _REMEDIES[number] if number else None


def _advice(fault: Fault, target: str, choice: Choice, findings: list[Finding]) -> str | None:
    speculation, kind = choice.plan.speculation, fault.report and fault.report.kind
    if fault.bad_config or fault.by_host or fault.reason == "stall":
        return None  # These name their own remedy.
    if "TemplateSyntaxError" in fault.cause:
        template = str(choice.plan.engine.get("chat_template", ""))
        where = template if template and "{" not in template else "the chat template"
        return f"Mend {where}, which is not valid Jinja."
    checkpoint = speculation and speculation.vllm_config.get("model")
    # transformers blames the network for a mistyped name, where the check has the hub's answer.
    if kind == "not_found" or any(name in fault.cause for name in (target, checkpoint) if name):
        for finding in findings:
            if finding.message.startswith(UNREAD):
                return f"Likely cause: {finding.message.removeprefix(UNREAD)}"
    if not speculation or not speculation.learned:
        return None
    drafter = f"the drafter '{choice.drafter}'" + (f" ({checkpoint})" if checkpoint else "")
    if kind == "memory":
        return "The drafter takes memory too. Lower max_model_len, or give it shorter candidates."
    part = fault.report.drafter if fault.report else "possible"
    if part == "raised":
        return (
            f"It failed in {drafter}: download or copy it again, or see `draftgate recipes` for "
            "one that fits. To serve without it, add `--drafter none`."
        )
    if kind == "refused" or part == "ruled_out":
        return None  # A refusal names the option.
    return f"Try `--drafter none`, to see whether {drafter} is the cause."


def _with(drafter: str) -> str:
    return "with no drafter" if drafter == NONE else f"with the drafter '{drafter}'"
