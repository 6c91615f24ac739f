"""Where an engine's own lines go."""

import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.processes import log_files, output
from tests.faults.support import serve
from tests.harness import wait_for

LINES = ["INFO plain", '\x1b[0;36m(EngineCore pid=7)\x1b[0;0m {"message": "a \\"b\\""}', "1%\r99%"]


@pytest.mark.parametrize(("setting", "shown"), [("auto", True), ("stderr", True), ("file", False)])
def test_lines_reach_standard_error_with_the_models_name(setting, shown):
    with serve("--engine-log", setting, engine={"prints": LINES}) as gateway:
        [file] = gateway.log_path.with_name("logs").iterdir()
        wait_for(lambda: "INFO plain" in file.read_text() and "ready in" in gateway.log)
        lines = gateway.log.splitlines()
    assert ("[m] INFO plain" in lines, "[m] 99%" in lines) == (shown, shown)
    record = {"process_name": "EngineCore", "message": 'a "b"', "model_name": "m"}
    assert [json.loads(line) for line in lines if line.startswith("{")] == [record] * shown


def test_a_terminal_gets_none_unless_asked(monkeypatch):
    ours, theirs = os.openpty()
    with open(ours, "w"), open(theirs, "w") as terminal:  # noqa: PTH123
        monkeypatch.setattr(sys, "stderr", terminal)
        assert [output.echo_is_wanted(setting) for setting in ("auto", "stderr")] == [False, True]


@given(st.lists(st.text("aé\n", max_size=5)), st.integers(1, 4))
def test_lines_stay_whole_however_they_arrive(capsys, pieces, size):
    data, lines = "".join(pieces).encode(), output.Echo("m")
    for start in [*range(0, len(data), size), len(data)]:
        lines.feed(data[start : start + size])
    assert capsys.readouterr().err.splitlines() == [f"[m] {line}" for line in data.decode().split()]


def test_a_file_is_rotated_while_its_engine_runs():
    with serve("--max-log-bytes", "10kB", engine={"chatter": 3000}) as gateway:
        folder = gateway.log_path.with_name("logs")
        wait_for(lambda: len(list(folder.iterdir())) == 2)
        [older] = folder.glob("*.1.log")
        assert set(older.read_text().split()) == {"x" * 99}


def test_rotation_keeps_one_older_file(tmp_path):
    descriptor = log_files.open_log(log := tmp_path / "engine-m.log")
    for line in (b"first\n", b"second\n", b"3\n"):
        os.write(descriptor, line)
        descriptor = log_files.rotated(log, 5, descriptor)
    os.close(descriptor)
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == ["second\n", "3\n"]
