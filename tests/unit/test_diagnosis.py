"""From an exception in an engine's process, by way of its report, to what the operator is told."""

import errno
from dataclasses import replace

import pytest
from pydantic import TypeAdapter, ValidationError

from draftgate.config.schema import Model
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.findings import Report
from draftgate.drafters.resolved import resolve_entry
from draftgate.engine import failures
from draftgate.errors import ConfigError
from draftgate.messages.failures import Failure
from draftgate.messages.variables import FOLDER_VARIABLE
from draftgate.supervisor.engine import diagnosis
from draftgate.supervisor.setup import Setup
from tests.tiny import FIVE


@pytest.fixture
def fault_of(monkeypatch, tmp_path):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))

    def fault_of(error):
        failures.report_error(error)
        return diagnosis.ended(1, diagnosis.reports_in(tmp_path, 0), ["KeyError: 'in the log'"])

    return fault_of


def raised(code, file="x.py"):
    with pytest.raises((Exception, ValidationError)) as caught:
        exec(compile(code, file, "exec"), {"TypeAdapter": TypeAdapter, "errno": errno})
    return caught.value


def in_worker(code, file):
    return raised(f"exec(compile({code!r}, {file!r}, 'exec'))", "/lib/vllm/v1/worker/gpu_worker.py")


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (raised("TypeAdapter(int).validate_python('hf_secret')"), None),
        (ValueError("No available memory for the cache blocks"), "Lower max_model_len"),
        (FileNotFoundError("outgoing traffic is disabled"), "Likely cause: it is mistyped"),
        (raised("1 / 0", "/lib/vllm/v1/spec_decode/eagle.py"), "It failed in the drafter"),
        (raised("1 / 0", "/lib/vllm/v1/worker/gpu/model_runner.py"), "Try `--drafter none`"),
        (RuntimeError("Speculative decoding is not supported here"), "Try `--drafter none`"),
        (RuntimeError("Engine core initialization failed"), "Try `--drafter none`"),
        (raised("1 / 0", "/lib/vllm/tokenizers/registry.py"), None),
        (raised("import absent", "/app/draftgate/engine/server.py"), None),
        (in_worker("1 / 0", "/lib/vllm/envs.py"), None),
        (in_worker("1 / 0", "/lib/vllm/model_executor/model_loader/default_loader.py"), None),
    ],
)
def test_a_sound_drafter_is_not_blamed_for_a_failed_start(fault_of, tmp_path, error, advice):
    (doubts := Report("m")).unread(Unreadable("it is mistyped"))
    resolved = resolve_entry("m", Model(**FIVE["eagle3"].model()))
    setup = Setup.of(replace(resolved, target_findings=tuple(doubts.findings)), None)
    failed = diagnosis.StartError(fault_of(error), tmp_path / "log")
    incident = diagnosis.at_start(failed, setup)
    cause, *between, _ = str(incident.error).splitlines()
    assert [advice in line for line in between] == ([True] if advice else [])
    assert "hf_secret" not in cause
    assert ("in the log" in cause) == ("initialization failed" in str(error))


@pytest.mark.parametrize(
    ("error", "by_host"),
    [
        (OSError(errno.ENOSPC, "Kein Platz"), True),
        (raised("raise RuntimeError('no cache') from OSError(errno.EROFS, '')"), True),
        (RuntimeError("write failed: No space left on device (os error 28)"), True),
        (OSError(errno.ENOENT, "gone"), False),
        (ConfigError("no option 'No space left on device'"), False),
    ],
)
def test_the_host_is_blamed_by_the_errors_number(fault_of, error, by_host):
    fault = fault_of(error)
    assert (fault.by_host, "Make room" in fault.cause) == (by_host, by_host)
    assert fault.bad_config == isinstance(error, ConfigError)


def test_an_echo_gives_way_to_the_report_or_the_log_of_the_process_that_failed(fault_of):
    echo = RuntimeError("Engine core initialization failed. See root cause above.")
    assert fault_of(echo).cause == "KeyError: 'in the log'"
    reports = [Failure(cause="echo", kind="echo", time=2), Failure(cause="root", time=1)]
    assert diagnosis.ended(1, reports, []).cause == "root"
    assert diagnosis.ended(1, reports[:1], []).cause == "echo"


def test_an_error_from_before_the_engine_was_last_healthy_is_no_cause(fault_of, tmp_path):
    fault_of(ValueError("a bad grammar"))
    [report] = diagnosis.reports_in(tmp_path, 0)
    assert diagnosis.reports_in(tmp_path, report.time + 1) == []
