"""What `train` decides and refuses before and after the long work."""

import json
import tomllib
from argparse import Namespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.cli.main import main
from draftgate.config.schema import Config, Model
from draftgate.errors import ConfigError
from draftgate.messages.training import Learning, Validation
from draftgate.prompts.records import Prompt
from draftgate.speculation.counters import Counters
from draftgate.training import collecting, fitting, install, report
from draftgate.training.head_spec import HeadSpec, plan_head, usual_taps
from draftgate.training.pipeline import Pipeline
from draftgate.training.report import render_training
from draftgate.training.split import Split, split
from draftgate.training.workspace import Record, Workspace, disk_cap
from draftgate.tuning.folder import Folder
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
    assert 0 < len(aside) < len(training) and found.duplicates == len(again)


def places(prompts):
    return {prompt.place for prompt in prompts}


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ((0, 50), (0, 90)),
        ((0, 6000), (0, 9000)),
        ((0, 20_000), (15_000, 20_000)),
        ((0, 900), (840, 900)),
    ],
)
def test_a_folder_that_has_grown_or_shrunk_judges_nothing_that_was_trained_on(earlier, later):
    first, second = (
        split([Prompt(str(n), f"Question {n}") for n in range(*r)]) for r in (earlier, later)
    )
    assert not places(first.training) & places(second.aside)
    assert not places(first.aside) & places(second.training)
    assert len(second.aside) == pytest.approx(min((later[1] - later[0]) / 10, 512), rel=0.2, abs=5)


def conversation(name, turns, opening=()):
    """Each turn's request, with a system message that changes every time."""
    said = [*opening]
    for turn in range(turns):
        said.append({"role": "user", "content": f"Turn {turn} about {name}"})
        yield Prompt(
            str(name),
            [{"role": "system", "content": f"It is {name}:{turn}"}] * (not opening) + said,
        )
        said.append({"role": "assistant", "content": "Go on."})


@given(st.randoms(use_true_random=False))
def test_the_turns_of_a_conversation_are_on_one_side_whichever_of_them_were_captured(dice):
    prompts = [prompt for name in range(90) for prompt in conversation(name, 1 + name % 5)]
    first, second = (
        split(prompts[: dice.randrange(150, 270)]),
        split(prompts[dice.randrange(120) :: 2]),
    )
    assert not places(first.aside + second.aside) & places(first.training + second.training)


def test_requests_that_begin_with_the_same_examples_are_no_one_conversation():
    examples = [{"role": role, "content": "An example"} for role in ("user", "assistant") * 2]
    found = split([prompt for name in range(300) for prompt in conversation(name, 2, examples)])
    assert 15 < len(places(found.aside)) < 45 and not places(found.aside) & places(found.training)


def test_one_long_conversation_is_refused():
    with pytest.raises(ConfigError, match="the 60 prompts are from 1 conversations"):
        split(list(conversation(0, 60, [{"role": "user", "content": "Hello"}])))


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
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    assert f"speculators=={install.SPECULATORS}" in groups["dev"]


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

    monkeypatch.setattr(collecting, "served", interrupted)
    monkeypatch.setattr(fitting, "run_module", lambda *_: None)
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
        (("--pipeline-parallel-size", 3), 60, "Train with --pipeline-parallel-size 1"),
        (("--hf-overrides", '{"architectures": ["Gemma2ForCausalLM"]}'), 60, "cannot have one"),
        (("--hf-overrides", '{"architectures": []}'), 60, "another program, such as MLX"),
    ],
)
def test_what_cannot_work_is_refused_before_any_engine_starts(train, flags, prompts, words):
    status, said = train(*flags, prompts=prompts)
    assert status == 2 and words in said and "Starting the engine" not in said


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


def judged(head, rival=None, served=0.7, curve=(1.0, 2.0, 2.0), seen=2.1, **facts):
    points = [
        Validation(step=100 * n, seconds=n, loss=1, accepted_length=length, positions=[0.55])
        for n, length in enumerate(curve)
    ]
    points[-1].seen_length = seen
    learning = Learning(**{"step": 2000, "steps_per_pass": 100, "curve": points} | facts)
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
        (
            {"served": 0.3, "curve": (1, 1.5, 2)},
            "raise --minutes or --passes, and go on with --from DIR",
        ),
        ({"served": 0.3, "step": 400}, "too short"),
        ({"served": 0.3, "seen": 3}, "needs more examples"),
        ({"served": 0.02, "known_share": 0.2}, "vocabulary holds only 20%"),
        ({"served": 0.3}, "more of them are unlikely to help"),
    ],
)
def test_the_report_says_why_a_head_lost_and_what_to_try(changes, advice):
    record, results = judged(1.0, **changes)
    setbacks = report.setbacks(record, results, "trained", "DIR")
    page = render_training(record, results, setbacks, "serve")
    for words in (advice, "does not clearly beat no drafter", "Learning curve", "&lt;b&gt;"):
        assert words in page
    assert ("more examples" in page) == ("more examples" in advice)


@pytest.mark.parametrize(("accepted", "delivered"), [(40, "given"), (60, "trained")])
def test_a_head_that_vllm_accepts_less_than_the_given_one_is_not_delivered(
    tmp_path, monkeypatch, accepted, delivered
):
    record, _ = judged(1.0)
    arms = [arm(name, {3: STEADY}) for name in ("trained", "given")]
    workspace = Workspace(Folder(tmp_path))
    for each, count, folder in zip(
        arms, (accepted, 50), (workspace.drafter, workspace.given), strict=True
    ):
        folder.mkdir(parents=True)
        (folder / "model.safetensors").write_text(each.name)
        for measurement in each.measurements:
            measurement.counters = Counters(drafts=100, draft_tokens=300, accepted_tokens=count)
    monkeypatch.setattr(Pipeline, "_judge", lambda *_: concluded(run_of(*arms)))
    args = Namespace(
        minutes=1, passes=1, raw=True, temperature=0, max_tokens=9, max_disk_gb=None, publish=None
    )
    config = Config(models={"m": Model(model=TARGET)})
    results = Pipeline(args, config, EIGHT_B, record, workspace).run(Split([], [], 0))
    assert (workspace.drafter / "model.safetensors").read_text() == delivered
    said = report.setbacks(record, results, "trained", "DIR", "given")[0]
    assert ("DIR holds the one given" in said) == (delivered == "given")
