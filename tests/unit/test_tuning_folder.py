import json

import pytest

from draftgate.cli.main import main
from draftgate.errors import ConfigError
from draftgate.tuning.confirmation import pending
from draftgate.tuning.folder import Folder, open_folder
from draftgate.tuning.results import read_results
from tests.tiny import checkpoint
from tests.unit.tuning_runs import RECORDED, arm, run_of


def planned(*names):
    return run_of(*(arm(name, {4: []}) for name in names), baseline=[])


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    folder.save(run_of(arm("a", {4: [120, 121]}), arm("failed", {}, error="no weights")))
    return folder


def test_a_resumed_run_has_only_the_unfinished_measurements_left(folder):
    results = folder.resume(planned("a", "failed", "new"))
    assert [len(results.missing(each)) for each in results.arms] == [0, 1, 3, 3]
    assert results.arm("failed").error is None


def test_a_recorded_version_1_run_resumes_with_only_its_confirmation_left(tmp_path):
    (tmp_path / "results.json").write_bytes(RECORDED.read_bytes())
    again = read_results(RECORDED)
    for each in again.arms:
        each.measurements = []
    results = Folder(tmp_path).resume(again)
    assert results.arms == read_results(RECORDED).arms
    # Its measurements have length 8 fastest at one stream, and 4 at four.
    left = pending(results).arm
    assert (left.name, left.lengths, left.candidates) == ("ngram", ["auto"], [0, 4, 8])


def test_a_drafter_that_crashed_may_be_mended_without_losing_the_rest(tmp_path):
    folder = Folder(tmp_path)
    folder.save(run_of(arm("a", {4: [120, 121]}), arm("crashed", {4: [90]}, error="no memory")))
    mended = planned("a", "crashed")
    mended.arm("crashed").digest = "less memory"
    assert [len(each.measurements) for each in folder.resume(mended).arms] == [3, 2, 0]


@pytest.mark.parametrize(
    ("flag", "message"), [("--promts", "--prompts?"), ("--skip-check", "only")]
)
def test_a_slip_in_a_flag_is_caught_before_an_engine_starts(tmp_path, capsys, flag, message):
    assert main(["tune", str(tmp_path), "--out", str(tmp_path / "out"), flag, "x"]) == 2
    assert message in capsys.readouterr().err


def test_more_repeats_extend_a_run(folder):
    more = planned("a")
    more.workload.repeats = 4
    results = folder.resume(more)
    assert results.missing(results.arm("a")) == [(2, 4, 1), (3, 4, 1)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda run: setattr(run.workload, "digest", "x"), "the prompts"),
        (lambda run: setattr(run.workload, "max_tokens", 9), "--max-tokens"),
        (lambda run: setattr(run.hardware, "gpus", ["MI300X"]), "the hardware"),
        (lambda run: setattr(run.baseline, "digest", "x"), "the model or its options"),
        (lambda run: setattr(run.arm("a"), "digest", "x"), "drafter 'a'"),
        (lambda run: run.arms.pop(), "drafter 'a'"),
    ],
)
def test_another_run_is_neither_mixed_in_nor_overwritten(folder, change, named):
    before = (folder.path / "results.json").read_bytes()
    change(other := planned("a"))
    with pytest.raises(ConfigError, match=f"differs in {named}"):
        folder.resume(other)
    assert (folder.path / "results.json").read_bytes() == before


@pytest.mark.parametrize("name", ["draftgate.yaml", "report.html", "results.json"])
def test_a_file_of_the_users_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(ConfigError, match="another --out"):
        Folder(tmp_path).resume(planned("a"))
    assert (tmp_path / name).read_text() == '{"mine": true}'


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        open_folder(tmp_path),
        pytest.raises(ConfigError, match="another `draftgate tune`"),
        open_folder(tmp_path),
    ):
        pass


def test_added_fields_are_ignored_and_a_later_format_asks_for_an_upgrade(folder):
    path = folder.path / "results.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"added_later": 1}))
    assert read_results(path).name == "chat"
    path.write_text(json.dumps(stored | {"format_version": 2}))
    with pytest.raises(ConfigError, match="Upgrade draftgate"):
        read_results(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune MODEL --out out", "no drafter to measure"),
        ("verify MODEL", "no drafter is selected"),
        ("tune --config two.yaml --out out", "Pick one with --only: a, b"),
        ("tune --config draftgate.yaml --out .", "would overwrite your config"),
        ("tune MODEL --drafter ngram --out two.yaml", "cannot be the folder"),
        ("tune MODEL --drafter ngram --out out --prompts gone.csv", "gone.csv: No such file"),
        ("tune MODEL --drafter ngram --out out --concurrency 1,0", "'0': give a whole number"),
        ("tune MODEL --drafter ngram --out out --repeats 1", "whole number from 2"),
        ("verify MODEL --drafter ngram --tolerance nan", "give a number from 0"),
    ],
)
def test_bad_usage_exits_2_before_any_engine_starts(tmp_path, monkeypatch, capsys, line, message):
    target = str(checkpoint("target"))
    model = {"model": target, "drafter": "ngram"}
    (tmp_path / "two.yaml").write_text(json.dumps({"models": {"a": model, "b": model}}))
    (tmp_path / "draftgate.yaml").write_text(json.dumps({"models": {"a": model}}))
    monkeypatch.chdir(tmp_path)
    try:
        status = main([target if word == "MODEL" else word for word in line.split()])
    except SystemExit as stopped:
        status = stopped.code
    assert status == 2
    assert message in capsys.readouterr().err
