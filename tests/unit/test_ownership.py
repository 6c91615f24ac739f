"""Each fact has one owner, each class its own name, and what was released stays importable."""

import ast
import importlib
from collections import Counter
from pathlib import Path

import pytest

import draftgate
from draftgate.config.schema import Model
from draftgate.supervisor.lifecycle import IllegalChange, check_change
from draftgate.supervisor.model import Supervisor

APP = Path(draftgate.__file__).parent
SOURCES = {path.relative_to(APP): ast.parse(path.read_text()) for path in APP.rglob("*.py")}


def test_an_illegal_change_of_state_says_what_was_expected_and_what_came():
    check_change("m", "failed", "swapping")
    with pytest.raises(IllegalChange) as raised:
        check_change("m", "failed", "ready")
    assert str(raised.value) == "m is 'failed': expected 'swapping' or 'stopped', but got 'ready'"
    with pytest.raises(IllegalChange, match="expected no change, but got 'ready'"):
        check_change("m", "stopped", "ready")


def test_nobody_else_writes_to_a_supervisor():
    with pytest.raises(AttributeError):
        Supervisor("m", Model(model="org/m"), None, 60).state = "ready"
    written = [
        f"{path}: {ast.unparse(node)}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.Subscript)
        and isinstance(node.ctx, ast.Store)
        and "supervisor." in ast.unparse(node)
    ]
    assert written == []


def test_no_two_public_classes_share_a_name():
    classes = (n for tree in SOURCES.values() for n in tree.body if isinstance(n, ast.ClassDef))
    names = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("config.launch.Launch", "messages.launch.Launch"),
        ("config.launch.STATS_ROUTE", "messages.launch.STATS_ROUTE"),
        ("drafters.files.Folder", "drafters.files.LocalFiles"),
        ("engine.lengths.Lengths", "engine.lengths.LengthControl"),
        ("engine.steering_messages.Plan", "messages.steering.Directive"),
        ("engine.steering_messages.Report", "messages.steering.Readout"),
        ("supervisor.changes.Refused", "supervisor.changes.ChangeDenied"),
        ("tuning.charts.Series", "tuning.charts.Trace"),
        ("tuning.client.Refused", "workloads.client.Refused"),
        ("tuning.comparison.Output", "workloads.client.Output"),
        ("tuning.load.measure", "workloads.load.measure"),
        ("tuning.prompt_files.read_records", "workloads.prompt_files.read_records"),
        ("tuning.prompt_records.Prompt", "workloads.prompt_records.Prompt"),
        ("tuning.prompts.BUILT_IN", "workloads.prompts.BUILT_IN"),
        ("tuning.results.Measurement", "workloads.measurements.Measurement"),
        ("tuning.statistics.latency", "workloads.measurements.latency"),
        ("tuning.traffic.Request", "workloads.traffic.Request"),
    ],
)
def test_a_name_that_moved_is_the_same_thing_in_its_old_place(old, new):
    def find(name):
        module, _, member = name.rpartition(".")
        return getattr(importlib.import_module(f"draftgate.{module}"), member)

    assert find(old) is find(new)
