from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.faults.support import DRAFTERS, ask, code, events, in_flight, model, serve, wait_state
from tests.harness import ADMIN_KEY, wait_for
from tests.tiny import checkpoint


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    go = tmp_path_factory.mktemp("swap") / "go"
    drafters = {
        **DRAFTERS,
        "broken": {"method": "ngram", "engine": {"fail_if": "/"}},
        "slow": {"method": "ngram", "engine": {"wait_for": str(go)}},
        "misfit": {"model": str(checkpoint("wrong_width"))},
    }
    with serve(model=str(checkpoint("target")), drafters=drafters, drain_timeout=4) as gateway:
        gateway.go = go
        yield gateway


@pytest.fixture
def gateway(shared):
    shared.go.unlink(missing_ok=True)
    assert shared.change("m", drafter="first").is_success
    return shared


def served_by(response):
    assert response.is_success
    return response.headers["x-draftgate-drafter"]


def test_a_swap_drains_old_requests_and_holds_new_ones(gateway):
    with in_flight(gateway, 4, stream=True, max_tokens=30, delay=0.05) as old:
        accepted = gateway.change("m", wait=False, drafter="second")
        assert (accepted.status_code, accepted.json()["last_swap"]["outcome"]) == (202, "running")
        wait_state(gateway, "draining")
        assert served_by(ask(gateway)) == "second"
        assert [(served_by(s.result()), len(events(s.result()))) for s in old] == [
            ("first", 31)
        ] * 4
    assert gateway.model()["last_swap"]["outcome"] == "done"
    metrics = gateway.metrics()
    assert metrics.get("draftgate_output_tokens_total", drafter="first") == 120
    assert metrics.get("draftgate_output_tokens_total", drafter="second") == 1
    assert metrics.get("draftgate_acceptance_rate", drafter="first") is None


def test_a_failed_swap_brings_the_old_drafter_back_and_says_why(gateway):
    response = gateway.change("m", drafter="broken")
    assert code(response) == (502, "swap_failed")
    assert (
        "'first' serves now. Cause: ValueError: bad weights" in response.json()["error"]["message"]
    )
    view = gateway.model()
    assert (view["state"], view["drafter"], view["fallback"]) == ("ready", "first", False)
    assert view["last_swap"]["outcome"] == "failed"


def test_a_drafter_that_does_not_fit_is_refused_without_a_restart(gateway):
    engines = gateway.engines()
    assert code(gateway.change("m", drafter="misfit")) == (422, "bad_pairing")
    assert gateway.engines() == engines


@pytest.mark.parametrize(
    "change",
    [{"drafter": "suffix"}, {"drafter": "../x"}, {"drafter": {"model": "x"}}, {"model": "x"}, {}],
)
def test_nothing_undeclared_can_be_named(gateway, change):
    assert gateway.change("m", **change).status_code == 400
    assert gateway.model()["drafter"] == "first"


def test_of_concurrent_swaps_one_runs_and_the_rest_are_refused(gateway):
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda _: gateway.change("m", wait=False, drafter="slow"), range(6))
        assert sorted(answer.status_code for answer in answers) == [202, *[409] * 5]
    assert code(gateway.change("m", drafter="none")) == (409, "busy")
    gateway.go.touch()
    assert served_by(ask(gateway)) == "slow"


def test_a_swap_goes_on_when_its_caller_hangs_up(gateway):
    with pytest.raises(httpx.ReadTimeout):
        gateway.http.put(
            "/admin/models/m/drafter?wait=true",
            json={"drafter": "slow"},
            headers={"Authorization": f"Bearer {ADMIN_KEY}"},
            timeout=0.5,
        )
    wait_state(gateway, "swapping")
    gateway.go.touch()
    assert served_by(ask(gateway)) == "slow"


def test_a_swap_during_a_restart_is_refused(gateway):
    gateway.go.touch()
    gateway.change("m", drafter="slow")
    gateway.go.unlink()
    gateway.engines()[0].kill()
    wait_state(gateway, "restarting")
    assert code(gateway.change("m", drafter="none")) == (409, "busy")
    gateway.go.touch()
    assert served_by(ask(gateway)) == "slow"


def test_a_crash_during_the_drain_sends_its_requests_to_the_new_engine(gateway, tmp_path):
    with in_flight(gateway, act="hang", tries=str(tmp_path / "t"), times=1) as [request]:
        gateway.change("m", wait=False, drafter="none")
        wait_state(gateway, "draining")
        gateway.engines()[0].kill()
        assert served_by(request.result()) == "none"
    assert "SIGKILL" in gateway.model()["last_error"]


def test_a_swap_that_cannot_drain_is_called_off(gateway):
    with in_flight(gateway, act="prefill", seconds=5.5) as [request]:
        assert "drain_timeout" in gateway.change("m", drafter="none").text
        assert served_by(ask(gateway)) == served_by(request.result()) == "first"


def test_a_length_changes_live_among_the_candidates_and_survives_a_restart(gateway):
    assert code(gateway.change("m", num_speculative_tokens=3)) == (409, "length_not_offered")
    view = gateway.change("m", drafter="second", num_speculative_tokens=1).json()
    assert view["num_speculative_tokens"] == 1
    [engine] = gateway.engines()
    assert "0, 1, 3, auto" in gateway.change("m", num_speculative_tokens=2).text
    for length in ("auto", 0, 3):
        answer = gateway.change("m", wait=False, num_speculative_tokens=length)
        assert (answer.status_code, answer.json()["num_speculative_tokens"]) == (200, length)
    assert gateway.engines() == [engine]
    engine.kill()
    assert ask(gateway).is_success
    assert gateway.model()["num_speculative_tokens"] == 3


def test_a_failed_model_can_be_started_with_another_drafter():
    drafters = {"broken": {"method": "ngram", "engine": {"fail_if": "/"}}}
    models = {"a/b": model(drafters=drafters), "other": model()}
    with serve(models=models, wait="listening") as gateway:
        wait_for(lambda: gateway.http.get("/health").is_success)
        assert gateway.change("a/b", drafter="broken").status_code == 502
        assert gateway.model("a/b")["state"] == "failed"
        assert gateway.change("a/b", drafter="none").status_code == 200
        assert served_by(ask(gateway, model="a/b")) == "none"


def test_sigterm_during_a_swap_answers_everyone(tmp_path):
    drafters = {"slow": {"method": "ngram", "engine": {"wait_for": str(tmp_path / "never")}}}
    with serve(drafters=drafters, drafter="none") as gateway, ThreadPoolExecutor() as pool:
        caller = pool.submit(gateway.change, "m", drafter="slow")
        wait_for(lambda: gateway.model()["state"] == "swapping")
        with in_flight(gateway) as [held]:
            gateway.process.terminate()
            assert code(held.result()) == (503, "shutting_down")
        assert "shutting down" in caller.result().text
        assert gateway.process.wait(30) == 0
