"""`make test-gpu` and the count of costs, as far as they go with no GPU and no engine."""

import os
import subprocess
import sys

from tests.harness import ROOT
from tests.tiny import FIVE

FAILING = """
import pytest

@pytest.fixture
def broken():
    raise OSError("/home/someone/secret-model")

def test_good(): print("secret prompt")
def test_bad(): assert "secret answer" == ""
def test_unstarted(broken): pass
def test_skipped(): pytest.skip("secret reason")
"""
STARTING = """
import subprocess, sys
from tests.harness import COLD, environment

def test_two_starts():
    for _ in range(2):  # Each ends at once, for want of a launch file.
        subprocess.run([sys.executable, "-m", "draftgate.engine"], env=environment(**COLD))

def test_a_second_in_an_orphan():
    burn = "import os, time\\nif not os.fork():\\n  while time.process_time() < 1: pass"
    subprocess.run([sys.executable, "-c", burn], stdout=subprocess.PIPE)
"""


def run(*words, cwd=ROOT):
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env = {name: value for name, value in env.items() if name not in ("MAKEFLAGS", "ARGS")}
    return subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)


def pytest_on(code, folder, *words):
    (folder / "test_it.py").write_text(code)
    return run(sys.executable, "-m", "pytest", *words, cwd=folder)


def test_with_no_gpu_it_says_so_and_fails():
    done = run("make", "test-gpu", f"PYTHON={sys.executable}")
    assert done.returncode and "is a CPU build, and uses no GPU" in done.stderr
    assert "passed" not in done.stdout


def test_it_selects_the_five_drafters_auto_the_skipped_drafter_a_swap_and_train():
    done = run(sys.executable, "-m", "tests.gpu", "--rehearse", "--collect-only", "-q")
    assert done.returncode == 0, done.stdout
    tests = [line.partition("::")[2] for line in done.stdout.splitlines() if "::" in line]
    for behaviour in ("are_exact_in_a_batch", "replays_graphs", "length_cycles", "auto_skips"):
        drafters = {test.split("[")[1].split("-")[0] for test in tests if behaviour in test}
        assert drafters == set(FIVE)
    for behaviour in ("swap_under_load", "acceptance_rose", "dflash_learns"):
        assert sum(behaviour in test for test in tests) == 1
    assert not any("interpreter" in test or "verify" in test for test in tests)


def test_its_report_names_each_failure_and_holds_no_message_or_path(tmp_path):
    done = pytest_on(FAILING, tmp_path, "-p", "tests.gpu.report")
    before, report = done.stdout.split("paste from here -----\n")
    assert done.returncode == 1 and "secret" in before
    assert "secret" not in report and "/" not in report
    _, software, *rest = report.splitlines()
    assert all(f"{name} " in software for name in ("draftgate", "vllm", "torch", "python"))
    assert rest == [
        "1 passed, 2 failed, 1 skipped",
        "FAILED test_bad: AssertionError in its call",
        "FAILED test_unstarted: OSError in its setup",
        "----- to here -----",
    ]


def test_a_run_prints_its_costs_and_fails_above_its_budget_of_starts(tmp_path):
    over, within = (
        pytest_on(STARTING, tmp_path, "-p", "tests.harness.costs", f"--engine-starts={budget}")
        for budget in (1, 2)
    )
    assert (over.returncode, within.returncode) == (1, 0)
    assert "2 engine starts of 1 allowed" in over.stdout and "over the budget" in over.stdout
    rows = (tmp_path / ".cache/test-costs.tsv").read_text().splitlines()
    (_, starts, _), (seconds, none, _) = (row.split("\t") for row in rows)
    assert (starts, none) == ("2", "0") and float(seconds) >= 0.95
