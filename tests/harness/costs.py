"""A pytest plugin: what each test costs, in CPU-seconds and in starts of a real engine."""

import contextlib
import ctypes
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import pytest

ENGINE_STARTS = 130
"""The budget of a whole run. Before raising it, see whether a test can share an engine.

It has a few to spare, since `tune` and `train` start one more where a drafter happens to win.
"""

LOG = Path(".cache", "test-costs.tsv")
_PR_SET_CHILD_SUBREAPER = 36
_SHOWN = 25


def cpu_seconds():
    """Of this process and all that it has started, living or not."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Meter:
    """In a process that runs tests. A shared fixture is charged to the test that needs it first."""

    def __init__(self):
        # An engine outlives its gateway by a moment, and would then be counted by nobody.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._folder = Path(tempfile.mkdtemp(prefix="tests-", dir="/tmp"))  # Short, for sockets.
        self._starts = self._folder / "starts"
        self._starts.touch()
        self._counted, self._seconds = 0, cpu_seconds()
        os.environ["TEST_RUN_FOLDER"] = str(self._folder)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        if call.when == "teardown":
            seconds, starts = cpu_seconds(), self._starts.read_text().count("\n")
            item.user_properties.append(("cost", (seconds - self._seconds, starts - self._counted)))
            self._seconds, self._counted = seconds, starts
        return (yield)

    def pytest_unconfigure(self):
        shutil.rmtree(self._folder, ignore_errors=True)  # Which ends the fork servers.
        waiting = [p for p in psutil.Process().children() if "forkserver" in _command(p)]
        psutil.wait_procs(waiting, timeout=5)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _command(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


class Summary:
    """In the process that prints."""

    def __init__(self, budget):
        self._budget, self._seconds, self._starts = budget, Counter(), Counter()

    def pytest_runtest_logreport(self, report):
        if report.when == "teardown" and (cost := dict(report.user_properties).get("cost")):
            self._seconds[report.nodeid], self._starts[report.nodeid] = cost

    def pytest_sessionfinish(self, session):
        if self._starts.total() > self._budget and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        rows = (f"{s:.2f}\t{self._starts[test]}\t{test}\n" for test, s in self._seconds.items())
        with contextlib.suppress(OSError):
            LOG.parent.mkdir(exist_ok=True)
            LOG.write_text("".join(rows))

    def pytest_terminal_summary(self, terminalreporter):
        if not self._seconds:
            return
        say = terminalreporter.write_line
        seconds, starts = _by_file(self._seconds), _by_file(self._starts)
        terminalreporter.section("CPU-seconds and engine starts, by file")
        for file, spent in seconds.most_common():
            if spent >= 10 or starts[file]:
                say(f"{spent:7.1f} {starts[file]:3} {file}")
        terminalreporter.section(f"the {_SHOWN} dearest tests, and all that started an engine")
        for rank, (test, spent) in enumerate(self._seconds.most_common()):
            if rank < _SHOWN or self._starts[test]:
                say(f"{spent:7.1f} {self._starts[test]:3} {test}"[:160])
        total = starts.total()
        say(f"{seconds.total():.0f} CPU-seconds, {total} engine starts of {self._budget} allowed.")
        if total > self._budget:
            say("FAILED: over the budget of starts, which is in tests/harness/costs.py.", red=True)


def _by_file(by_test):
    sums = Counter()
    for test, value in by_test.items():
        sums[test.partition("::")[0]] += value
    return sums


def pytest_addoption(parser):
    parser.addoption("--engine-starts", type=int, default=ENGINE_STARTS, help="Fail above these.")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    if is_worker or not getattr(config.option, "numprocesses", None):
        config.pluginmanager.register(Meter())
    if not is_worker:
        config.pluginmanager.register(Summary(config.option.engine_starts))
