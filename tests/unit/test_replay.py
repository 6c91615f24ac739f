import json
import random
import subprocess
import sys

import pytest

from benchmarks import replay
from benchmarks.replay import BadSweeps, Choice, read_panels

HEADER = "target,method,benchmark,baseline_tok_s,n,tok_s,mean_accepted_length,per_position"
SWEEPS = f"""{HEADER}
big,eagle3,math,1000,1,1500,1.8,0.8
big,eagle3,math,1000,2,2000,2.4,0.8 0.6
small,mtp,chat,4000,1,2000,1.5,0.5
"""


def saved(tmp_path, content):
    path = tmp_path / "sweeps.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def run(path):
    command = [sys.executable, replay.__file__, str(path)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def panel(accept, seconds):
    return {
        length: Choice(took, tuple(accept**i for i in range(1, length + 1)))
        for length, took in seconds.items()
    }


def test_each_choice_has_the_published_speed_and_length_0_pays_a_tenth(tmp_path):
    panels = read_panels(saved(tmp_path, SWEEPS))
    speeds = {
        length: choice.throughput for length, choice in panels["big", "eagle3", "math"].items()
    }
    assert speeds == pytest.approx({0: 1000 / 1.1, 1: 1500, 2: 2000})
    assert len(panels) == 2


@pytest.mark.parametrize(
    "content",
    [
        SWEEPS.encode("utf-8-sig"),
        SWEEPS.encode("utf-16"),
        SWEEPS.replace("\n", "\r\n"),
        SWEEPS.replace("\n", "\r"),
        "\n" + SWEEPS.replace("\n", "\n\n") + ",,,,,,,\n",
        SWEEPS.replace(HEADER, HEADER.upper()).replace("big", "Big", 1),
        SWEEPS.replace(",", " , "),
        SWEEPS.replace(",", "\t"),
        SWEEPS.replace(",", ";").replace(".", ","),
        SWEEPS.replace("1500", '"1,500"'),
        "\n".join(",".join(reversed(line.split(","))) + ",note" for line in SWEEPS.splitlines()),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    clean = read_panels(saved(tmp_path, SWEEPS))
    assert read_panels(saved(tmp_path, content)) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no column target"),
        (HEADER, "no measurements"),
        (SWEEPS.replace(",tok_s", ",speed"), "has no column tok_s"),
        (SWEEPS.replace("1500", "fast"), "line 2: tok_s must be a number above 0, not 'fast'"),
        (SWEEPS.replace("1500", "0"), "line 2: tok_s must be a number above 0"),
        (SWEEPS.replace("1500", "inf"), "line 2: tok_s must be a number above 0"),
        (SWEEPS.replace("1000,1,", "1000,1.5,"), "line 2: n must be a whole number"),
        (SWEEPS.replace("0.8 0.6", "0.8"), "line 3: per_position must hold 2 rates"),
        (SWEEPS.replace("0.8 0.6", "80 60"), "line 3: per_position must hold 2 rates from 0 to 1"),
        (SWEEPS + "big,eagle3,math,1000,1,1400,1.8,0.8", "line 5: .* already has a row for n = 1"),
        (SWEEPS + "big,eagle3", "line 5: n must be a number"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(BadSweeps, match=message):
        read_panels(saved(tmp_path, content))


def test_the_last_line_is_json_that_meets_the_targets(tmp_path):
    result = json.loads(run(saved(tmp_path, SWEEPS)).stdout.splitlines()[-1])
    assert result.keys() == {"panels", "mean", "worst"}
    assert result["panels"] == 2
    assert 0.99 <= result["mean"] <= 1.005
    assert 0.97 <= result["worst"] <= result["mean"]


def test_a_missing_file_is_bad_usage_with_no_traceback(tmp_path):
    result = run(tmp_path / "absent.csv")
    assert result.returncode == 2
    assert "absent.csv" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "choices",
    [
        pytest.param(panel(0.9, {0: 1, 3: 1.3, 7: 1.5, 11: 1.7, 15: 1.9}), id="longest wins"),
        pytest.param(panel(0.6, {0: 1, 3: 1.4, 7: 2.0, 11: 2.6, 15: 3.2}), id="shortest wins"),
        pytest.param(panel(0.8, {0: 1, 1: 4, 2: 4.2, 3: 4.4, 4: 4.6, 5: 4.8}), id="0 wins by far"),
        pytest.param(panel(0.1, {0: 1, 3: 9, 7: 11, 15: 14}), id="probes are dear"),
        pytest.param(panel(0.85, {0: 1, 3: 1.5, 7: 3.0, 11: 2.9, 15: 3.1}), id="two peaks"),
        pytest.param(panel(0.8, {0: 1, 1: 1.5, 2: 2, 3: 2.2, 4: 1.6, 5: 2.6}), id="one is cheap"),
    ],
)
def test_awkward_panels_stay_within_3_percent_of_their_best(choices):
    assert replay.replay(choices, random.Random(0)) >= 0.97


def test_a_controller_that_never_learns_scores_its_own_length(monkeypatch):
    monkeypatch.setattr(replay.Controller, "choose", lambda self, requests: 1)
    choices = {0: Choice(1.0), 1: Choice(3.0, (0.5,))}
    assert replay.replay(choices, random.Random(0)) == pytest.approx(0.5, rel=0.01)
