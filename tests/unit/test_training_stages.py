"""What the long stages of `train` do when a part of them fails."""

import asyncio
from pathlib import Path

import pytest

from draftgate.config.schema import Model
from draftgate.errors import ConfigError, DraftgateError
from draftgate.measuring.client import Refused
from draftgate.measuring.requests import Defaults
from draftgate.messages.training import Job, Learning
from draftgate.prompts.records import Prompt
from draftgate.training import fitting
from draftgate.training.answers import Answering
from draftgate.training.head_spec import HeadSpec
from draftgate.training.workspace import Workspace
from draftgate.tuning.folder import Folder


class Engine:
    """Takes the place of the client. A prompt is the name of its own outcome."""

    def __init__(self, folder, restarted):
        self.folder, self.restarted = folder, restarted

    async def room(self, body):
        return 100

    async def answer(self, body):
        outcome, number = body["prompt"], body["request_id"].partition("-")[2]
        if error := {"refused": Refused, "failed": DraftgateError}.get(outcome):
            raise error("PRIVATE")
        await asyncio.sleep(0)
        (self.folder / f"{number}.{outcome}").touch()

    async def assert_undisturbed(self, drafter):
        if self.restarted:
            raise DraftgateError("the engine was restarted")


def answer(folder, restarted=False, **counts):
    outcomes = [outcome for outcome, count in counts.items() for _ in range(count)]
    prompts = [Prompt(f"line {n}", outcome) for n, outcome in enumerate(outcomes)]
    answering = Answering(prompts, Defaults(raw=True), folder)
    return asyncio.run(answering.run(Engine(folder, restarted), 8))


def test_a_few_bad_prompts_are_left_out_and_the_notes_quote_none(tmp_path):
    assert answer(tmp_path, failed=3, unsound=2, refused=30, safetensors=40) == [
        "30 prompts were refused, such as line 5.",
        "3 prompts failed in vLLM, such as line 0.",
        "2 answers had broken hidden states, such as line 3.",
    ]
    assert len(list(tmp_path.glob("*.safetensors"))) == 40


def test_a_target_whose_states_are_all_broken_is_refused_early(tmp_path):
    with pytest.raises(ConfigError, match="zero or not finite"):
        answer(tmp_path, unsound=500)
    assert len(list(tmp_path.iterdir())) < 25


@pytest.mark.parametrize(("failed", "restarted"), [(40, False), (1, True)])
def test_a_failing_engine_ends_the_run_and_the_samples_stay(tmp_path, failed, restarted):
    with pytest.raises(DraftgateError):
        answer(tmp_path, restarted, safetensors=30, failed=failed)
    assert len(list(tmp_path.glob("*.safetensors"))) > 20


def test_too_few_answers_leave_the_folder_free_for_other_prompts(tmp_path):
    with pytest.raises(ConfigError, match="only 19 answers"):
        answer(tmp_path, safetensors=19, empty=40)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Gives each try's job and environment. The trainer works only with plain kernels."""
    workspace, tries = Workspace(Folder(tmp_path)), []
    workspace.trainer.mkdir(parents=True)

    def trainer(words, env, *_):
        tries.append((job := Job.model_validate_json(Path(words[-1]).read_text()), env))
        if not job.plain_kernels:
            raise DraftgateError("no Triton")
        (workspace.trainer / "head").mkdir()
        (workspace.trainer / "progress.json").write_text(Learning().model_dump_json())

    def run(on_gpu=True, **settings):
        model, spec = Model(model="m", **settings), HeadSpec("eagle3", [1], 2, 8, 9)
        fitting.Fitting(model, spec, None, 1, None, workspace).train(on_gpu=on_gpu)
        return tries

    monkeypatch.setattr(fitting, "run_module", trainer)
    return run


def test_only_on_a_gpu_is_a_failed_training_tried_with_plain_kernels(fit):
    with pytest.raises(DraftgateError, match="the trainer failed: no Triton"):
        fit(on_gpu=False)
    tries = [(job.plain_kernels, env.get("TORCHDYNAMO_DISABLE")) for job, env in fit()]
    assert tries == [(False, None), (False, None), (True, "1")]


@pytest.mark.parametrize(
    ("settings", "devices", "visible"),
    [
        ({}, None, None),
        ({"devices": [1, 3]}, [1, 3], None),
        ({"engine": {"device_ids": "2,3"}, "drafter": "none"}, [2, 3], None),
        ({"engine": {"device_ids": ["GPU-a", "GPU-b"]}}, None, "GPU-a,GPU-b"),
    ],
)
def test_the_trainer_keeps_to_the_models_gpus(fit, settings, devices, visible):
    job, env = fit(**settings)[0]
    assert (job.devices, env.get("CUDA_VISIBLE_DEVICES")) == (devices, visible)
