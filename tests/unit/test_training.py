"""What `train` decides and refuses before and after the long work."""

import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.cli.main import main
from draftgate.config.schema import Model
from draftgate.errors import ConfigError
from draftgate.host import installed
from draftgate.messages.training import Learning, Validation
from draftgate.prompts.records import Prompt
from draftgate.speculation.counters import Counters
from draftgate.training import head_spec, pipeline, report
from draftgate.training.head_spec import HeadSpec, plan_head, usual_taps
from draftgate.training.report import render_training
from draftgate.training.split import split
from draftgate.training.workspace import Record, disk_cap
from tests.harness import ROOT
from tests.tiny import checkpoint
from tests.unit.tuning_runs import STEADY, arm, concluded, run_of

TARGET = str(checkpoint("target"))
EIGHT_B = HeadSpec("eagle3", [2, 18, 33], depth=36, width=4096, vocabulary=151_936)
FORMS = [
    lambda n: f"Question number {n}",
    lambda n: f"  question  NUMBER\n{n}",
    lambda n: [{"role": "user", "content": [{"type": "text", "text": f"Question number {n}"}]}],
]


@given(st.integers(50, 300), st.lists(st.integers(0, 49)), st.randoms(use_true_random=False))
def test_no_duplicate_of_a_prompt_set_aside_is_trained_on(count, again, dice):
    numbers = dice.sample([*range(count), *again], count + len(again))
    found = split([Prompt(str(n), dice.choice(FORMS)(n), {"seed": dice.random()}) for n in numbers])
    aside, training = ({p.place for p in part} for part in (found.aside, found.training))
    assert not aside & training and len(aside | training) == count
    assert 16 <= len(aside) < len(training) and found.duplicates == len(again)


@pytest.mark.parametrize(("earlier", "later"), [(50, 90), (100, 900), (3000, 3300), (6000, 9000)])
def test_a_folder_that_has_grown_judges_nothing_that_was_trained_on(earlier, later):
    prompts = [Prompt(str(n), f"Question {n}") for n in range(later)]
    first, second = split(prompts[:earlier]), split(prompts[::-1])
    assert not {p.place for p in first.training} & {p.place for p in second.aside}
    assert len(second.aside) == pytest.approx(min(max(later / 10, 16), 512), rel=0.25)


def test_the_commonest_prompts_are_trained_on_too():
    common = [Prompt("common", f"Common {n}") for n in range(40)]
    found = split(common * 50 + [Prompt("rare", f"Rare {n}") for n in range(400)])
    assert sum(prompt.place == "common" for prompt in found.training) > 30


@given(st.integers(1, 200))
def test_the_taps_are_different_layers_before_the_last(depth):
    taps = usual_taps(depth)
    assert taps == sorted(set(taps)) and taps[0] >= 0 and taps[-1] < depth


@pytest.mark.parametrize(("depth", "taps"), [(32, [2, 16, 29]), (36, [2, 18, 33]), (7, [2, 3, 4])])
def test_the_taps_are_those_of_published_eagle3_heads(depth, taps):
    assert usual_taps(depth) == taps


@pytest.mark.parametrize(("head", "taps"), [("eagle3", [2, 4, 5]), ("dflash", [2, 4, 6])])
def test_a_head_to_continue_sets_the_method_and_the_taps(head, taps):
    found = plan_head("m", Model(model=TARGET), None, str(checkpoint(head)))
    assert (found.method, found.taps) == (head, taps)


@given(st.integers(0, 10**13), st.none() | st.integers(1, 10**12))
def test_the_cap_and_the_checkpoints_fit_on_the_disk_or_the_run_is_refused(free, asked):
    try:
        cap = disk_cap(EIGHT_B, asked, free)
    except ConfigError as refusal:
        assert "Raise it" in str(refusal) or "larger disk" in str(refusal)
        assert asked or free < 20e9
    else:
        assert 50 * 256 * 32768 <= cap <= free - EIGHT_B.head_bytes and asked in (None, cap)


def test_the_pinned_trainer_is_the_one_that_the_command_asks_for():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["train"] == [f"speculators=={head_spec.SPECULATORS}"]


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs the command up to its first engine, which leaves a sample and is interrupted."""

    def interrupted(*_):
        (tmp_path / "out/work/samples/0.safetensors").write_bytes(b"states")
        raise KeyboardInterrupt

    def run(*flags, prompts=60):
        (tmp_path / "p.txt").write_text("".join(f"{n}\n{n}\n" for n in range(prompts)))
        words = f"train {TARGET} --prompts {tmp_path}/p.txt --out {tmp_path}/out".split()
        return main([*words, *map(str, flags)]), capsys.readouterr().err

    monkeypatch.setattr(pipeline, "served", interrupted)
    return run


@pytest.mark.parametrize(
    ("flags", "prompts", "words"),
    [
        ((), 49, "49 different prompts, and training needs at least 50"),
        (("--max-disk-gb", 10**6), 60, "larger disk, or lower --max-disk-gb"),
        (("--max-disk-gb", 0.001), 60, "--max-disk-gb is too small"),
        (("--from", checkpoint("wrong_width")), 60, "of width 258"),
        (("--from", checkpoint("dspark")), 60, "is a checkpoint for dspark"),
        (("--from", checkpoint("dflash"), "--method", "EAGLE-3"), 60, "Leave out --method"),
        (("--from", "/no/such/head"), 60, "there is no folder /no/such/head"),
    ],
)
def test_what_cannot_work_is_refused_before_any_engine_starts(train, flags, prompts, words):
    status, said = train(*flags, prompts=prompts)
    assert status == 2 and words in said and "Starting the engine" not in said


def test_without_the_trainer_it_names_the_extra(train, monkeypatch):
    monkeypatch.setattr(installed, "version", lambda name: "" if name == "speculators" else "1")
    status, said = train()
    assert status == 1 and "`train` extra" in said


def test_only_the_same_command_resumes_and_the_working_files_are_private(train, tmp_path):
    assert train()[0] == 130
    assert (tmp_path / "out/work").stat().st_mode & 0o777 == 0o700
    assert "Resuming" in train("--minutes", 3)[1]
    assert "differs in --method or --from" in train("--method", "dflash")[1]
    assert "differs in the prompts" in train(prompts=61)[1]
    record = json.loads((file := tmp_path / "out/training.json").read_text())
    file.write_text(json.dumps(record | {"finished": True}))
    assert "holds a finished run" in train()[1]
    assert not (tmp_path / "out/work").exists()


@pytest.mark.parametrize("name", ["work", "drafter", "draftgate.yaml"])
def test_a_users_own_files_are_not_overwritten(train, tmp_path, name):
    (tmp_path / "out" / name).mkdir(parents=True)
    status, said = train()
    assert status == 2 and "would be overwritten" in said


def judged(head, rival=None, served=0.7, curve=(1.0, 1.5, 2.0), steps_per_pass=100):
    points = [
        Validation(step=100 * n, seconds=n, loss=1, accepted_length=length, positions=[0.7])
        for n, length in enumerate(curve)
    ]
    learning = Learning(step=200, steps_per_pass=steps_per_pass, curve=points)
    record = Record(method="eagle3", start="<b>", identity={}, learning=learning)
    speeds = {"trained": head, "now": rival}
    arms = [arm(name, {3: [s * gain for s in STEADY]}) for name, gain in speeds.items() if gain]
    for measurement in arms[0].measurements:
        measurement.counters = Counters(
            position_draft_tokens=(100,), position_accepted_tokens=(round(100 * served),)
        )
    results = run_of(*arms)
    results.incumbent = "now"
    results.confirmations = [each.model_copy() for each in arms]
    return record, concluded(results)


@pytest.mark.parametrize(
    ("head", "rival", "winner"),
    [(2, 1.5, "trained"), (1.53, 1.5, "now"), (1.2, 1.5, "now"), (1.02, None, "none")],
)
def test_a_head_is_selected_only_if_it_clearly_beats_none_and_the_present_one(head, rival, winner):
    record, results = judged(head, rival)
    assert results.recommendation.drafter == winner
    assert bool(report.setbacks(record, results, "trained", "DIR")) == (winner != "trained")


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"served": 0.02}, "read this target differently"),
        ({"served": 0.7}, "more --repeats"),
        ({"served": 0.3}, "raise --minutes, and go on with --from DIR"),
        ({"served": 0.3, "steps_per_pass": 10}, "capture more traffic"),
    ],
)
def test_the_report_says_why_a_head_lost_and_what_to_try(changes, advice):
    record, results = judged(1.0, **changes)
    setbacks = report.setbacks(record, results, "trained", "DIR")
    page = render_training(record, results, setbacks, "serve")
    for words in (advice, "does not clearly beat no drafter", "Learning curve", "&lt;b&gt;"):
        assert words in page
