"""A pytest plugin that ends a run with a report to paste into a bug report.

It holds versions, and names from our own code. No message, path or variable goes into it.
"""

import re
from collections import Counter
from pathlib import Path

import pytest

from draftgate.host import hardware, installed
from tests.harness import mode

_TESTS = Path(__file__).parents[1]
_MOST_LISTED = 15

outcomes = {}
"""By test: `passed`, `skipped`, or where it failed."""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        outcomes[item.name] = f"{call.excinfo.type.__name__} in its {call.when}{_place(call)}"
    elif report.skipped or call.when == "call":
        outcomes[item.name] = report.outcome
    return report


def _place(call):
    ours = [entry for entry in call.excinfo.traceback if _TESTS in Path(entry.path).parents]
    return f", at {Path(ours[-1].path).name}:{ours[-1].lineno + 1}" if ours else ""


def lines():
    machine, software = hardware.describe(), hardware.software()
    # A kernel's name may hold a company's or a host's.
    software["system"] = re.match(r"\w* ?[\d.]*", software["system"])[0]
    software["vllm"] = installed.vllm_version() if mode.ON_A_GPU else mode.NEWEST.release
    gpus = ", ".join(f"{count} × {name}" for name, count in Counter(machine.gpus).items())
    yield f"GPUs: {gpus or 'unknown'}" if mode.ON_A_GPU else "A rehearsal on the CPU: no GPU ran."
    yield ", ".join(f"{name} {version}" for name, version in software.items())
    failed = {test: what for test, what in outcomes.items() if what not in ("passed", "skipped")}
    counts = Counter(outcomes.values())
    yield f"{counts['passed']} passed, {len(failed)} failed, {counts['skipped']} skipped"
    for test, what in list(failed.items())[:_MOST_LISTED]:
        yield f"FAILED {test}: {what}"
    if len(failed) > _MOST_LISTED:
        yield f"and {len(failed) - _MOST_LISTED} more"


def pytest_unconfigure(config):
    if outcomes:
        print("\n----- draftgate's GPU report: paste from here -----", *lines(), sep="\n")
        print("----- to here -----")
