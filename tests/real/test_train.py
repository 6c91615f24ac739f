"""The whole loop on a tiny target: capture, train, judge and serve."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml
from safetensors.torch import load_file, save_file

from draftgate.config.vllm.versions import NEWEST
from tests.harness import environment, serve, wait_for
from tests.harness.mode import GPU_VLLM
from tests.real.training import MODEL, PROMPTS, TOKENS, Training, assert_states_are_their_tokens
from tests.tiny import ALPHABET, checkpoint, greedy_text

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


@pytest.fixture(scope="module")
def eagle(tmp_path_factory, vllm):
    """From captured traffic, and interrupted while it trains."""
    folder = tmp_path_factory.mktemp("eagle")
    with serve({"models": {"m": MODEL}}, "--capture-dir", folder / "traffic", vllm=vllm) as gateway:
        gateway.complete(PROMPTS[:40] * 2, TOKENS)
        # A stop string ends a request outside the engine's core.
        gateway.complete(PROMPTS[40:], TOKENS, stop=["mn"], user="u-1")
        wait_for(lambda: gateway.model()["capture"]["captured"] == 2)
    model = MODEL | {"drafter": "ngram", "capture": str(folder / "traffic")}
    training = Training(folder, model, "--prompts", "traffic", "--passes", 25, vllm=vllm)
    work = training.out / "work"
    said = training.interrupt(lambda: any(work.glob("trainer/checkpoints/[4-9]")))
    samples = [load_file(file) for file in work.glob("samples/*.safetensors")]
    mode = work.stat().st_mode & 0o777
    forget = [sys.executable, "-m", "draftgate", "forget", folder / "traffic", "--user", "u-1"]
    forgot = subprocess.check_output(forget, env=environment(vllm), text=True)
    shutil.rmtree(folder / "traffic")
    (folder / "traffic").mkdir()  # It has rotated meanwhile.
    seen = {"said": said, "samples": samples, "mode": mode, "forgot": forgot}
    return SimpleNamespace(**seen, **vars(training.finish()))


@pytest.mark.gpu
def test_each_stored_state_is_that_of_its_token_and_the_mask_covers_the_answer(eagle):
    assert_states_are_their_tokens(eagle.samples, 55)


def test_no_prompt_that_is_trained_on_is_judged(eagle):
    record = eagle.record
    assert (record.prompts + record.aside, record.duplicates) == (80, 40)
    assert 0 < eagle.results.workload.prompts == record.aside < 16


@pytest.mark.gpu
def test_acceptance_rose_and_vllm_confirms_it_against_the_present_drafter(eagle):
    assert eagle.curve[0].accepted_length < 1.5 and eagle.served.mean_accepted_length > 3.5
    assert [arm.name for arm in eagle.results.arms] == ["none", "ngram", "trained"]
    assert eagle.results.arm("trained").verification.passed


def test_the_same_command_resumes_the_training_where_it_stopped(eagle):
    assert "The same command resumes" in eagle.said and "[1/3]" not in eagle.done.stderr
    assert "Found checkpoint" in (eagle.out / "logs/trainer.log").read_text()
    steps = [point.step for point in eagle.curve]
    assert steps == sorted(set(steps)) and steps[0] == 0
    assert eagle.record.learning.progress == 1


def test_users_text_is_private_while_it_runs_and_gone_afterwards(eagle):
    assert eagle.mode == 0o700
    files = [file for file in eagle.out.rglob("*") if file.is_file()]
    assert [file.name for file in files if re.search(rb"private \d", file.read_bytes())] == []
    assert not (eagle.out / "work").exists()


def test_forget_names_the_head_that_a_users_requests_went_into(eagle):
    assert "Removed 1 of 2 records." in eagle.forgot
    assert f"  {eagle.out.resolve() / 'drafter'}" in eagle.forgot.splitlines()


def test_the_written_config_is_the_users_whole_one_and_serves_the_head(eagle):
    written = yaml.safe_load((eagle.out / "draftgate.yaml").read_text())
    model = written["models"]["m"]
    assert written["models"]["other"]["aliases"] == ["kept"] and "capture" in model
    assert model["drafters"]["trained"]["model"] == str(eagle.out / "drafter")
    assert model["drafter"] == eagle.results.recommendation.drafter
    with serve(written, "--only", "m", "--drafter", "trained", "--spec-tokens", 3) as gateway:
        assert gateway.text("abc", 40) == greedy_text("abc", 40)
        assert gateway.metrics().get("draftgate_mean_accepted_length") > 3.5
        assert gateway.model()["warnings"] == []


def test_the_report_has_the_curve_and_the_acceptance_by_position(eagle):
    page = (eagle.out / "report.html").read_text()
    assert page.count("<title>Step ") == len(eagle.curve) > 5
    assert "Acceptance by position" in page


@pytest.mark.gpu
@pytest.mark.rig
def test_dflash_learns_and_the_newest_vllm_serves_it(tmp_path, vllm):
    run = Training(tmp_path, MODEL, "--method", "dflash", "--passes", 35, vllm=vllm).finish()
    assert run.curve[0].accepted_length < 1.5 and run.served.mean_accepted_length > 3
    drafter = {"model": str(run.out / "drafter"), "num_speculative_tokens": 3}
    with serve({"models": {"m": MODEL | {"drafter": drafter}}}, vllm=GPU_VLLM or NEWEST) as gateway:
        assert gateway.text("private 3 a", TOKENS) == greedy_text("private 3 a", TOKENS)
        assert gateway.metrics().get("draftgate_mean_accepted_length") > 3


def test_a_fine_tune_continues_its_base_models_head_within_the_cap_on_disk(eagle, tmp_path):
    fine_tune = shutil.copytree(checkpoint("target"), tmp_path / "fine-tune")
    weights = load_file(fine_tune / "model.safetensors")
    letters = weights["lm_head.weight"][:, : len(ALPHABET)]
    letters.copy_(letters.roll(-2, 1))  # It skips two letters.
    save_file(weights, fine_tune / "model.safetensors", {"format": "pt"})
    flags = ("--from", eagle.out / "drafter", "--passes", 4, "--max-disk-gb", 0.014)
    training = Training(tmp_path, MODEL | {"model": str(fine_tune)}, *flags)
    (tmp_path / "prompts.txt").write_text("\n".join("x" * 300 + prompt for prompt in PROMPTS))
    run = training.finish()
    # Held to the model that its config names, it would look right from the start.
    assert run.curve[0].accepted_length < 1.5 and run.served.mean_accepted_length > 3
    [given] = (r for r in run.results.summary if (r.drafter, r.length) == ("given", 3))
    assert given.mean_accepted_length < 1.5 and not run.record.kept_given
    assert (
        "given"
        not in yaml.safe_load((run.out / "draftgate.yaml").read_text())["models"]["m"]["drafters"]
    )
    config = json.loads((run.out / "drafter/config.json").read_text())
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(fine_tune)
    assert run.record.learning.samples == 0.014e9 // (341 * (4 * 128 * 2 + 9))
    assert "The cap on disk was reached" in (run.out / "report.html").read_text()


def test_a_target_whose_extraction_fails_is_stopped_before_it_answers(tmp_path):
    training = Training(tmp_path, MODEL | {"model": str(checkpoint("mtp_target"))})
    done = training.run()
    assert done.returncode == 1, done.stderr
    assert "hidden states" in done.stderr and "--drafter none" not in done.stderr
    assert not list(training.out.glob("work/samples/*.safetensors"))
