"""Capture in a running gateway, and a head that was trained on it."""

import pytest

from draftgate.errors import ConfigError
from draftgate.prompts.sample import load_sample
from draftgate.supervisor.engine.canary import HEADLINE
from draftgate.training.split import split
from tests.faults.support import TARGET, ask, model, serve
from tests.harness import wait_for


def test_two_replicas_share_a_folder_and_keep_only_answered_generations(tmp_path):
    env, key = {"DRAFTGATE_API_KEY": "the-key"}, {"Authorization": "Bearer the-key"}
    with serve("--capture-dir", tmp_path, env=env) as one, serve(capture=str(tmp_path)) as two:
        assert "capture is on. Users' text is kept in" in one.log
        assert ask(one, headers=key | {"X-User": "the-user"}, prompt="first").is_success
        assert ask(one, prompt="unauthorised").status_code == 401
        assert ask(two, prompt="failed", act="error").status_code == 500
        assert ask(two, prompt="private", store=False).is_success
        assert ask(two, "/tokenize", prompt="no generation").is_success
        assert ask(two, prompt="second", stream=True).is_success
        wait_for(lambda: two.model()["capture"]["captured"] == 1)
        assert two.metrics().get("draftgate_captured_requests_total", model_name="m") == 1
        one.process.terminate()
        assert one.process.wait(30) == 0
    assert sorted(prompt.content for prompt in load_sample(tmp_path).prompts) == ["first", "second"]
    assert not any("the-" in file.read_text() for file in tmp_path.iterdir())


def test_requests_that_say_store_false_are_counted_and_named_in_a_refusal(tmp_path):
    with serve(capture=str(tmp_path)) as gateway:
        for _ in range(3):
            assert ask(gateway, prompt="private", store=False).is_success
        wait_for(lambda: gateway.model()["capture"]["unstored"] == 3)
        assert gateway.metrics().get("draftgate_capture_unstored_total", model_name="m") == 3
        assert gateway.log.count("set capture.keep_unstored") == 1
        words = "3 so far. To keep those, serve with --capture-keep-unstored"
        with pytest.raises(ConfigError, match=words):
            load_sample(tmp_path)
        assert ask(gateway, prompt="kept").is_success
        wait_for(lambda: gateway.model()["capture"]["captured"] == 1)
    with pytest.raises(ConfigError, match=f"1 different prompts.*{words}"):
        split((sample := load_sample(tmp_path)).prompts, sample.shortfall)


def test_a_folder_that_cannot_be_written_fails_no_request_and_is_used_once_it_can(tmp_path):
    (obstacle := tmp_path / "traffic").touch()
    with serve(capture=str(obstacle)) as gateway:
        assert ask(gateway, prompt="lost").is_success
        dropped = "draftgate_capture_dropped_total"
        wait_for(lambda: gateway.metrics().get(dropped, reason="disk_error") == 1)
        assert f"cannot write to {obstacle}" in gateway.model()["capture"]["error"]
        assert gateway.log.count("cannot write to") == 1
        obstacle.unlink()
        assert ask(gateway, prompt="kept").is_success
        wait_for(lambda: gateway.model()["capture"]["captured"] == 1)
        assert gateway.model()["capture"]["error"] is None


def test_max_age_reaches_the_records_from_before_a_rename(tmp_path):
    with serve(capture=str(tmp_path)) as gateway:
        assert ask(gateway, prompt="old").is_success
        wait_for(lambda: gateway.model()["capture"]["captured"])
        assert gateway.reload({"models": {"new": model(capture=str(tmp_path))}}).is_success
        wait_for(lambda: list(tmp_path.glob("draftgate-new-*")))
        assert load_sample(tmp_path).total == 1
        brief = model(capture={"dir": str(tmp_path), "max_age": 1})
        assert gateway.reload({"models": {"new": brief}}).is_success
        wait_for(lambda: not list(tmp_path.glob("*.jsonl")))


def test_the_canarys_warning_ends_once_a_narrow_head_predicts_real_traffic():
    head = {"method": "eagle3", "model": TARGET, "num_speculative_tokens": 2}
    with serve(drafter=head, engine={"accepts": 0}) as gateway:

        def warned():
            return any(HEADLINE in warning for warning in gateway.model()["warnings"])

        assert warned()
        assert ask(gateway, max_tokens=100, accepts=2).is_success
        wait_for(lambda: not warned())
