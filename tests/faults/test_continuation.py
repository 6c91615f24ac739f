"""The gateway's side of continuing a stream, here and on another replica."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from draftgate.capture.records import head_of
from draftgate.config.keys import plain_keys
from draftgate.gateway.http.caller import peer_token
from tests.faults.support import DRAFTERS, ask, code, in_flight, model, post, raw, serve, wait_state
from tests.harness import key_file, key_of, wait_for

PEER = {"DRAFTGATE_PEER_KEY": "a secret of the replicas"}
TOKEN = peer_token(next(iter(plain_keys(PEER.values())))).decode()


class Stream(threading.Thread):
    """Reads a stream as it comes."""

    def __init__(self, gateway, tokens=100, headers=None, **body):
        super().__init__(daemon=True)
        self.gateway, self.headers, self.lines = gateway, headers, []
        self.body = {"stream": True, "noted": True, "max_tokens": tokens, "delay": 0.02} | body
        self.start()
        self.reach(1)

    def run(self):
        send = self.gateway.http.stream
        with send("POST", "/v1/completions", json=self.body, headers=self.headers) as response:
            for line in response.iter_lines():
                self.lines += [line] * bool(line)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.lines if line.startswith("data: {")]

    def reach(self, more):
        goal = len(self.events) + more
        wait_for(lambda: len(self.events) >= goal or not self.is_alive())

    def error(self):
        self.join(60)
        return self.events[-1]["error"]

    def assert_whole(self):
        self.join(60)
        assert not self.events[-1].get("error"), self.events[-1]
        numbers = [int(event["choices"][0]["text"]) for event in self.events]
        assert numbers == list(range(self.body["max_tokens"]))
        assert self.lines.count("data: [DONE]") == 1
        assert {line for line in self.lines if not line.startswith("data: ")} <= {": paused"}


def kill(gateway):
    wait_state(gateway, "ready")
    gateway.engines()[0].kill()
    wait_for(lambda: gateway.model()["last_error"])


def total(gateway, name):
    return sum(gateway.metrics().values(f"draftgate_{name}_total"))


def checkpoint(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "weights.txt").write_text(weights)
    return str(folder)


def test_a_stream_goes_on_through_many_crashes_and_is_not_convicted_for_them():
    with serve(max_restarts=50) as gateway:
        stream = Stream(gateway, 400, delay=0.01)
        for _ in range(9):
            stream.reach(12)
            kill(gateway)
        stream.assert_whole()
        assert ": paused" in stream.lines
        assert (total(gateway, "streams_continued"), total(gateway, "streams_cut_short")) == (9, 0)
        assert gateway.metrics().get("draftgate_requests_total", status="200") == 1


def test_a_stream_that_kills_the_engine_is_refused_and_those_beside_it_go_on():
    with serve(max_restarts=50) as gateway:
        others = [Stream(gateway, 150, user=str(number)) for number in range(3)]
        killer = Stream(gateway, kills_at=30)
        assert killer.error()["code"] == "engine_failed_twice"
        assert len(killer.events) == 31
        for stream in others:
            stream.assert_whole()
        assert code(ask(gateway, **killer.body)) == (400, "request_quarantined")
        assert gateway.model()["restarts"]["crash"] <= 3


def test_a_stream_that_kills_each_engine_only_after_some_headway_ends_too():
    with serve(max_restarts=50, env={"STEADY_AFTER": "0"}) as gateway:
        killer = Stream(gateway, 10_000, kills_after=10, delay=0)
        assert killer.error()["code"] == "engine_failed_twice"
        assert len(killer.events) == 16 * 10 + 1


def test_a_stream_goes_on_after_a_stall():
    with serve(stall_timeout=1) as gateway:
        stream = Stream(gateway)
        gateway.engines()[0].suspend()
        stream.assert_whole()
        assert gateway.model()["restarts"]["stall"] == 1


def test_a_swap_continues_long_streams_but_waits_for_one_that_cannot_go_on():
    with serve(drafters=DRAFTERS, drain_timeout=1) as gateway:
        stream = Stream(gateway, 200)
        assert gateway.change("m", drafter="second").status_code == 200
        assert stream.is_alive()
        stream.reach(2)
        stuck = Stream(gateway, ends_notes_at=0)
        assert gateway.change("m", drafter="first").status_code == 502
        stream.assert_whole()
        stuck.assert_whole()
        assert total(gateway, "streams_continued") == 1


def test_a_swap_to_other_weights_lets_streams_end_and_a_crash_never_mixes_two(tmp_path):
    settings = {"model": checkpoint(tmp_path / "target", "old"), "drafters": DRAFTERS}
    with serve(server={"max_rollback_bytes": 0}, drain_timeout=1, **settings) as gateway:
        stream = Stream(gateway, 400)
        checkpoint(tmp_path / "target", "new")
        assert gateway.change("m", drafter="second").status_code == 502
        kill(gateway)
        error = stream.error()
        assert error["code"] == "engine_failed" and "other weights" in error["message"]
        assert total(gateway, "streams_cut_short") == 1


def test_a_reader_that_lags_through_a_swap_misses_nothing():
    body = {"stream": True, "noted": True, "max_tokens": 300, "size": 20_000, "delay": 0.005}
    with serve(drafters=DRAFTERS, drain_timeout=1) as gateway, raw(gateway, post(body)) as client:
        received = client.recv(4096)
        assert gateway.change("m", drafter="second").status_code == 200
        kill(gateway)
        while b"[DONE]" not in received[-100:]:
            received += client.recv(2**20)
    assert received.count(b'"text": "') == 300 and b'"text": "299 ' in received


def test_notes_that_do_not_fit_are_dropped_and_the_stream_goes_on_without_them():
    with serve(server={"max_buffered_bytes": 2**20}) as gateway:
        Stream(gateway, 24_000, delay=0).assert_whole()
        assert Stream(gateway, 24_000, delay=0, kills_at=23_900).error()["code"] == "engine_failed"
        wait_state(gateway, "ready")
        stream = Stream(gateway)
        kill(gateway)
        stream.assert_whole()


def test_a_paused_stream_ends_at_hold_timeout(tmp_path):
    (gate := tmp_path / "may start").touch()
    with serve(engine={"wait_for": str(gate)}, hold_timeout=0.5) as gateway:
        stream = Stream(gateway, 400)
        gate.unlink()
        kill(gateway)
        assert stream.error()["code"] == "hold_timeout"


@contextlib.contextmanager
def replicas(folder, *, theirs=None, server=None, env=None, **settings):
    """Two gateways. The first hands on to the second, and its engine starts only once."""
    (gate := folder / "may start").touch()
    env = PEER | (env or {})
    with serve(**{"env": env} | settings | (theirs or {})) as other:
        server = {"failover_url": other.url} | (server or {})
        with serve(server=server, env=env, **settings, engine={"wait_for": str(gate)}) as gateway:
            gate.unlink()
            yield gateway, other, gate


def test_new_held_and_streaming_requests_go_to_the_other_replica_and_count_once(tmp_path):
    with replicas(tmp_path, capture=str(tmp_path / "traffic")) as (gateway, other, _):
        stream = Stream(gateway)
        with in_flight(gateway, max_tokens=50, delay=0.02, prompt="whole") as [whole]:
            kill(gateway)
            assert ask(gateway, prompt="new").status_code == whole.result().status_code == 200
        stream.assert_whole()
        assert gateway.model()["state"] == "restarting"
        assert (total(gateway, "requests_handed_on"), total(gateway, "streams_continued")) == (3, 1)
        assert (total(gateway, "requests"), total(other, "requests")) == (3, 0)
        wait_for(lambda: total(gateway, "captured_requests") == 3)
        assert total(other, "captured_requests") == 0
    lines = [line for file in (tmp_path / "traffic").rglob("*.jsonl") for line in file.open("rb")]
    assert len(list(filter(head_of, lines))) == 3


def test_a_stream_that_was_handed_on_survives_the_loss_of_that_engine_and_of_that_replica(tmp_path):
    with replicas(tmp_path) as (gateway, other, may_start):
        stream = Stream(gateway, 200)
        kill(gateway)
        stream.reach(12)
        kill(other)
        stream.reach(12)
        engine = other.engines()[0]
        other.process.kill()
        engine.kill()
        may_start.touch()
        stream.assert_whole()
        assert total(gateway, "requests_handed_on") == 1


@pytest.mark.parametrize("difference", ["weights", "key", "context"])
def test_a_request_waits_here_if_the_other_side_differs_and_the_log_says_how(tmp_path, difference):
    said = {"weights": "other weights", "key": "the same DRAFTGATE_PEER_KEY", "context": "at 50"}
    ours = checkpoint(tmp_path / "ours", "one")
    theirs = {"model": checkpoint(tmp_path / "theirs", "two" if difference == "weights" else "one")}
    theirs |= {"env": {"DRAFTGATE_PEER_KEY": "another"}} if difference == "key" else {}
    theirs |= {"engine": {"max_model_len": 50}} if difference == "context" else {}
    with replicas(tmp_path, model=ours, theirs=theirs) as (gateway, other, may_start):
        stream = Stream(gateway)
        kill(gateway)
        with in_flight(gateway, act="who") as [held]:
            wait_for(lambda: said[difference] in gateway.log)
            may_start.touch()
            assert held.result().json()["target"] == "one"
        stream.assert_whole()
        assert total(gateway, "requests_handed_on") == total(other, "output_tokens") == 0


def test_a_request_beyond_the_other_replicas_limits_waits_here(tmp_path):
    with replicas(tmp_path, theirs={"server": {"max_n": 1}}) as (gateway, _, may_start):
        kill(gateway)
        with in_flight(gateway, n=2) as [held]:
            wait_for(lambda: "it answered 400\n" in gateway.log)
            may_start.touch()
            assert held.result().status_code == 200


def test_a_url_that_leads_back_here_makes_no_loop(tmp_path):
    (gate := tmp_path / "may start").touch()
    models = {"m": model(engine={"wait_for": str(gate)})}
    with serve(models=models, env=PEER) as gateway:
        gateway.reload(
            {"server": {"failover_url": gateway.url}, "models": models}
        ).raise_for_status()
        stream = Stream(gateway)
        gate.unlink()
        kill(gateway)
        wait_for(lambda: "it answered 409" in gateway.log)
        assert gateway.model()["requests_in_flight"] <= 2
        gate.touch()
        stream.assert_whole()


def test_a_swap_hands_on_at_once_and_a_shutdown_when_its_time_is_up(tmp_path):
    server = {"shutdown_timeout": 0.5}
    with replicas(tmp_path, server=server, drafters=DRAFTERS, drain_timeout=1) as (
        gateway,
        _,
        gate,
    ):
        stream = Stream(gateway)
        assert gateway.change("m", wait=False, drafter="second").is_success
        assert ask(gateway, act="who").json()["drafter"] == "first"
        stream.assert_whole()
        gate.touch()
        wait_state(gateway, "ready")
        stream, [engine] = Stream(gateway, 200), gateway.engines()
        gateway.process.terminate()
        wait_for(lambda: gateway.http.get("/ready").status_code == 503)
        assert ask(gateway).status_code == 200
        engine.wait(10)
        assert stream.is_alive()
        stream.assert_whole()
        assert gateway.process.wait(10) == 0


def test_a_tenant_keeps_its_name_and_its_limits_on_the_other_replica(tmp_path):
    keys, red = key_file(tmp_path, "red", "blue"), key_of("red")
    theirs = {"tenants": {"red": {"max_requests": 1}}}
    with replicas(tmp_path, env=keys, theirs=theirs) as (gateway, other, may_start):
        gateway.http.headers.update(red)
        kill(gateway)
        seen = ask(gateway, act="echo").json()["headers"]
        assert (seen["x-draftgate-tenant"], seen["x-draftgate-apart"]) == ("red", "all")
        assert not seen.keys() & {"authorization", "x-draftgate-peer"}
        there = Stream(other, 400, headers=red)
        with ThreadPoolExecutor(1) as pool:
            held = pool.submit(ask, gateway)
            wait_for(lambda: "it answered 429" in gateway.log)
            may_start.touch()
            assert held.result().status_code == 200 and there.is_alive()


def test_only_a_replica_with_the_key_can_continue_a_stream_or_name_a_tenant(tmp_path):
    forged = {"x-draftgate-tenant": "blue", "x-draftgate-resume": "2 1 0"}
    with serve(env=PEER | key_file(tmp_path, "red", "blue")) as gateway:
        seen = ask(gateway, headers=key_of("red") | forged, act="echo").json()["headers"]
        assert seen["x-draftgate-tenant"] == "red" and "x-draftgate-resume" not in seen
        for token in ("", "wrong", *PEER.values()):
            headers = key_of("red") | forged | {"x-draftgate-peer": token}
            assert code(ask(gateway, headers=headers)) == (401, "invalid_peer_key")
        peer = {"x-draftgate-peer": TOKEN}
        assert gateway.http.get("/admin/models", headers=peer).status_code == 403
        assert code(ask(gateway, headers=peer | {"x-draftgate-resume": "x"})) == (409, "not_taken")
    with serve() as gateway:
        keyless = {"x-draftgate-peer": peer_token(b"").decode()}
        assert code(ask(gateway, headers=keyless)) == (401, "invalid_peer_key")


def test_failover_url_without_the_key_is_refused_with_the_remedy():
    server, env = {"failover_url": "http://127.0.0.1:1"}, {"DRAFTGATE_PEER_KEY": ""}
    with serve(server=server, env=env, wait=None) as gateway:
        assert gateway.process.wait(30) == 2
        assert "failover_url needs DRAFTGATE_PEER_KEY" in gateway.log
