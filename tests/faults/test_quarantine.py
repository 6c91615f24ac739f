"""A request that kills the engine, among others that do not."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.support import DRAFTERS, ask, code, events, in_flight, serve, wait_state
from tests.harness import wait_for


@pytest.fixture(scope="module")
def gateway():
    # Each test's killer counts once, and its second failure would cost the drafter.
    with serve(drafters=DRAFTERS, max_restarts=1, env={"STEADY_AFTER": "0"}) as gateway:
        yield gateway


def count(notes):
    return len(notes.read_text().split()) if notes.exists() else 0


def test_copies_of_a_killer_are_refused_without_reaching_the_engine(tmp_path):
    killer = {"act": "crash", "tries": str(tmp_path / "tries")}
    with serve(drafters=DRAFTERS, max_restarts=1) as gateway:
        assert code(ask(gateway, **killer)) == (502, "engine_failed_twice")
        for _ in range(5):
            refused = ask(gateway, **killer)
            assert code(refused) == (400, "request_quarantined")
            assert ask(gateway).headers["x-draftgate-drafter"] == "first"
        assert "quarantine_seconds" in refused.json()["error"]["message"]
        assert count(tmp_path / "tries") == 2

        assert gateway.change("m", drafter="second").is_success
        assert code(ask(gateway, **killer)) == (502, "engine_failed_twice")
        assert count(tmp_path / "tries") == 3, "one more try, with the other drafter"


def test_a_killer_that_outlasts_its_quarantine_never_costs_the_drafter():
    with serve(drafters=DRAFTERS, max_restarts=1, quarantine_seconds=0) as gateway:
        for _ in range(3):
            assert code(ask(gateway, act="crash")) == (502, "engine_failed_twice")
        assert ask(gateway).headers["x-draftgate-drafter"] == "first"
        assert gateway.model()["restarts"]["crash"] == 4


def test_a_drafter_that_fails_on_many_requests_is_still_dropped():
    with serve(drafters=DRAFTERS, max_restarts=1) as gateway:
        for prompt in "ab":
            ask(gateway, act="crash", prompt=prompt)
        assert ask(gateway).headers["x-draftgate-drafter"] == "none"


@pytest.mark.parametrize("killer_is_last", [True, False])
def test_bystanders_are_served_however_long_they_take(gateway, tmp_path, killer_is_last):
    """Where the killer came first, they share the engine with it in its second try too."""
    release, blow, tries = (tmp_path / name for name in ("release", "blow", "tries"))
    killer = {"act": "crash", "until": str(blow), "tries": str(tries)}
    bystanders = [{"prompt": number, "until": str(release)} for number in range(11)]
    bodies = [*bystanders, killer] if killer_is_last else [killer, *bystanders]
    before = wait_state(gateway, "ready")["restarts"]["crash"]
    with ThreadPoolExecutor(12) as pool:
        futures = []
        for body in bodies:
            futures.append(pool.submit(ask, gateway, **body))
            wait_for(lambda: gateway.metrics().get("vllm:num_requests_running") == len(futures))
        blow.touch()
        wait_for(lambda: count(tries) == 2 and gateway.model()["restarts"]["crash"] == before + 2)
        assert code(futures.pop(bodies.index(killer)).result()) == (502, "engine_failed_twice")
        release.touch()
        assert [future.result().status_code for future in futures] == [200] * 11
    assert count(tries) == (2 if killer_is_last else 3)


def test_a_killer_whose_stream_has_begun_is_known_when_it_is_sent_again(gateway, tmp_path):
    killer = {"act": "crash_midway", "stream": True, "prompt": str(tmp_path)}
    for _ in range(2):
        assert events(ask(gateway, **killer))[-2]["error"]["code"] == "engine_failed"
    assert code(ask(gateway, **killer)) == (400, "request_quarantined")


def test_a_request_that_was_answered_since_is_no_suspect(gateway, tmp_path):
    release = tmp_path / "release"
    for _ in range(3):
        release.unlink(missing_ok=True)
        with in_flight(gateway, until=str(release)) as [innocent]:
            wait_for(lambda: gateway.metrics().values("vllm:num_requests_running") == [1])
            gateway.engines()[0].kill()
            release.touch()
            assert innocent.result().is_success


def test_a_long_request_does_not_take_the_blame_for_killers_that_differ(gateway, tmp_path):
    def running():
        return gateway.metrics().values("vllm:num_requests_running") == [1]

    with in_flight(gateway, until=str(tmp_path / "release")) as [innocent]:
        for seed in range(3):
            wait_for(lambda: gateway.model()["state"] == "ready" and running())
            ask(gateway, act="crash_midway", stream=True, seed=seed)
        (tmp_path / "release").touch()
        assert innocent.result().is_success
