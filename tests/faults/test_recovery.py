import re
import signal
import time

import openai
import pytest

from tests.faults.support import DRAFTERS, ask, code, events, in_flight, model, serve, wait_state
from tests.harness import wait_for


@pytest.fixture(scope="module")
def gateway():
    models = {"m": model(stall_timeout=1, max_restarts=99), "other": model()}
    with serve(models=models, env={"STEADY_AFTER": "0"}) as gateway:
        yield gateway


def restarts(gateway, reason):
    return gateway.metrics().get("draftgate_engine_restarts_total", model_name="m", reason=reason)


def answered(gateway, status):
    return sum(gateway.metrics().values("draftgate_requests_total", model_name="m", status=status))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("act", ["crash", "core_dies"])
def test_a_request_that_has_sent_nothing_is_tried_on_the_new_engine(gateway, tmp_path, act, stream):
    before, tries = restarts(gateway, "crash"), tmp_path / "tries"
    response = ask(gateway, model="m", act=act, stream=stream, tries=str(tries), times=1)
    assert response.is_success
    assert "error" not in response.text[:200]
    assert len(tries.read_text().split()) == 2
    assert restarts(gateway, "crash") == before + 1


def test_a_request_that_kills_the_engine_twice_is_not_tried_again(gateway, tmp_path):
    tries = tmp_path / "tries"
    client = gateway.client().with_options(max_retries=2)
    with pytest.raises(openai.InternalServerError, match="kept failing"):
        client.chat.completions.create(
            model="m", messages=[], extra_body={"act": "crash", "tries": str(tries)}
        )
    assert ask(gateway, model="other").is_success
    assert ask(gateway, model="m").is_success
    assert len(tries.read_text().split()) == 2


def test_a_request_that_kills_the_engine_spares_its_neighbours_second_try(gateway):
    with in_flight(gateway, 3, model="m", max_tokens=20, delay=0.05) as neighbours:
        assert code(ask(gateway, model="m", act="crash")) == (502, "engine_failed_twice")
        assert [neighbour.result().status_code for neighbour in neighbours] == [200] * 3


def test_an_error_of_a_healthy_engine_is_passed_on_without_a_second_try(gateway, tmp_path):
    response = ask(gateway, model="m", act="error", tries=str(tmp_path / "tries"))
    assert response.status_code == 500
    assert len((tmp_path / "tries").read_text().split()) == 1


@pytest.mark.parametrize("act", ["crash_midway", "hang_midway", "core_dies_midway"])
def test_a_stream_under_way_ends_with_an_error_event(gateway, act):
    before = answered(gateway, 502)
    *tokens, error, done = events(ask(gateway, model="m", act=act, stream=True, max_tokens=3))
    assert (len(tokens), error["error"]["code"], done) == (3, "engine_failed", "[DONE]")
    wait_for(lambda: answered(gateway, 502) == before + 1)


@pytest.mark.parametrize("act", ["error", "error_midway"])
def test_a_healthy_engines_error_event_is_passed_on_and_counted_as_a_failure(gateway, act):
    before = answered(gateway, 500)
    response = ask(gateway, model="m", act=act, stream=True, headers={"X-Request-Id": act})
    assert events(response)[-2]["error"]["code"] == 500
    wait_for(lambda: re.search(rf" 500 \S+ model=m id={act}\n", gateway.log))
    assert answered(gateway, 500) == before + 1


def test_an_anthropic_stream_ends_with_a_named_error_event(gateway):
    response = ask(gateway, "/v1/messages", model="m", act="crash_midway", stream=True)
    assert response.text.split("\n\n")[-2].startswith("event: error\n")
    assert events(response)[-1]["type"] == "error"


def test_counters_outlive_the_engine(gateway):
    assert ask(gateway, model="m").is_success
    before = gateway.metrics().get("draftgate_output_tokens_total", model_name="m")
    ask(gateway, model="m", act="crash_midway", stream=True, max_tokens=0)
    ask(gateway, model="m", max_tokens=7)
    assert gateway.metrics().get("draftgate_output_tokens_total", model_name="m") == before + 7


def test_a_stalled_engine_is_restarted(gateway, tmp_path):
    before = restarts(gateway, "stall")
    assert ask(gateway, model="m", act="hang", tries=str(tmp_path / "t"), times=1).is_success
    assert restarts(gateway, "stall") == before + 1


@pytest.mark.parametrize("act", ["prefill", "compile"])
def test_slow_work_is_not_a_stall(gateway, act):
    before = restarts(gateway, "stall")
    assert ask(gateway, model="m", act=act, seconds=2.5).is_success
    assert restarts(gateway, "stall") == before


def test_a_slow_reader_is_not_a_stall(gateway):
    before = restarts(gateway, "stall")
    body = {"model": "m", "stream": True, "size": 2**16, "max_tokens": 500}
    with gateway.http.stream("POST", "/v1/completions", json=body) as response:
        time.sleep(2.5)
        response.read()
    assert len(events(response)) == 501
    assert restarts(gateway, "stall") == before


def test_a_frozen_engine_leaves_metrics_working_and_is_restarted():
    with serve(stall_timeout=1) as gateway:
        gateway.engines()[0].send_signal(signal.SIGSTOP)
        assert gateway.metrics().get("draftgate_engine_up") == 1
        assert ask(gateway).is_success
        assert gateway.model()["restarts"]["stall"] == 1
        summary = "The engine stopped making progress while serving with no drafter."
        assert gateway.model()["last_error_summary"] == summary


def test_an_engine_that_keeps_failing_comes_back_without_its_drafter(tmp_path):
    drafters = {"first": {**DRAFTERS["first"], "engine": {"fail_if": str(tmp_path / "broken")}}}
    with serve(drafters=drafters, max_restarts=2) as gateway:
        (tmp_path / "broken").touch()
        gateway.engines()[0].kill()
        assert ask(gateway).headers["x-draftgate-drafter"] == "none"
        view = gateway.model()
        assert (view["drafter"], view["selected_drafter"], view["fallback"]) == ("none", "first", 1)
        assert view["restarts"]["crash"] == 3
        assert "bad weights" in view["last_error"]
        assert view["last_error_summary"] == "The engine could not start with the drafter 'first'."
        assert gateway.metrics().get("draftgate_drafter_fallback") == 1
        wait_for(lambda: "serving without a drafter" in gateway.log)

        (tmp_path / "broken").unlink()
        assert gateway.change("m", drafter="first").json()["fallback"] is False
        assert gateway.metrics().get("draftgate_drafter_fallback") == 0


def test_the_process_fails_when_no_model_can_be_brought_back(tmp_path):
    with serve(
        engine={"fail_if": str(tmp_path / "broken")}, drafters=DRAFTERS, max_restarts=1
    ) as g:
        (tmp_path / "broken").touch()
        g.engines()[0].kill()
        assert ask(g).status_code == 503
        assert g.process.wait(30) == 1
        assert "m could not be started: ValueError: bad weights" in g.log


def test_waiting_for_a_restart_is_bounded_in_time_and_count():
    with serve(hold_timeout=2, max_queued_requests=2, env={"FIRST_BACKOFF": "60"}) as gateway:
        gateway.engines()[0].kill()
        wait_state(gateway, "restarting")
        assert gateway.http.get("/ready").status_code == 503
        assert gateway.http.get("/health").status_code == 200
        with in_flight(gateway, 2) as held:
            refused = ask(gateway)
            assert (*code(refused), refused.headers["retry-after"]) == (503, "queue_full", "1")
            assert [code(future.result()) for future in held] == [(503, "hold_timeout")] * 2
        assert not gateway.engines(), "the back-off is not over yet"
