"""The supervisors of a model that spans nodes, each before a stand-in engine."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import harness
from tests.faults.support import (
    DRAFTERS,
    TARGET,
    ask,
    code,
    events,
    in_flight,
    model,
    serve,
    wait_state,
)
from tests.harness import is_alive, node_flags, wait_for

SECRET = "hf_secret"


def settings(**more):
    return {"drafters": DRAFTERS, "engine": {"tensor_parallel_size": 6}, **more}


def node(flags, rank, *args, env=None, **more):
    return serve(*flags, "--node-rank", rank, *args, env=env, wait="listening", **settings(**more))


@contextlib.contextmanager
def group(env=None, theirs=None, **both):
    flags = node_flags()
    with (
        node(flags, 1, "--headless", env=env, **both | (theirs or {})) as follower,
        node(flags, 0, env=env, **both) as leader,
    ):
        leader.wait_ready(60)
        wait_for(lambda: follower.http.get("/health").is_success)
        yield leader, follower, flags


def serves_with(node, drafter):
    """A stand-in leader can swap between two heartbeats, before a follower has heard of it."""
    with contextlib.suppress(ValueError, IndexError, OSError, psutil.Error):
        return node.http.get("/health").is_success and launched(node)["drafter"] == drafter
    return False


def launched(gateway):
    (engine,) = gateway.engines()
    return json.loads(Path(engine.cmdline()[-1]).read_text())


def said(gateway, words):
    return wait_for(lambda: words in gateway.log)


def test_nodes_start_in_any_order_and_say_whom_they_wait_for():
    flags = (*node_flags(3), "--gpu-memory-utilization", "0.9")
    with node(flags, 2, "--gpu-memory-utilization", "0.90") as last:
        said(last, f"waiting for node 0 at 127.0.0.1, port {flags[5] + 1}")
        with node(flags, 0) as leader:
            said(leader, "waiting for node 1 to join")
            assert (leader.engines(), last.engines()) == ([], [])
            assert last.http.get("/live").status_code == 200
            assert code(last.http.get("/health")) == (503, "model_loading")
            with node(flags, 1, "--headless") as middle:
                leader.wait_ready(60)
                wait_for(lambda: all(n.http.get("/health").is_success for n in (middle, last)))
                options = [launched(each)["options"] for each in (leader, middle, last)]
                places = [(each["node_rank"], each["headless"]) for each in options]
                assert places == [(0, False), (1, True), (2, True)]
                assert ask(leader).status_code == 200
                assert code(ask(last)) == code(last.http.get("/ready")) == (503, "follower_node")


def test_a_group_comes_back_from_each_kind_of_loss_with_its_requests_and_its_length(tmp_path):
    more = {"drafter": "second", "max_restarts": 9}
    with group({"NODE_SILENCE": "4"}, **more) as (leader, follower, flags):
        assert leader.change("m", num_speculative_tokens=1).status_code == 200

        def survives(harm, cause, mend=lambda: None):
            (old,), go = leader.engines(), tmp_path / str(len(list(tmp_path.iterdir())))
            with in_flight(leader, until=str(go)) as (request,):
                harm()
                wait_for(lambda: not is_alive(old))
                mend()
                go.touch()
                assert request.result().status_code == 200
            assert cause in leader.log

        survives(follower.engines()[0].kill, "on node 1: the engine got signal 9")
        wait_for(follower.engines)
        assert launched(follower)["speculation"] == launched(leader)["speculation"]
        assert launched(follower)["speculation"]["length"] == 1

        (theirs,) = follower.engines()
        survives(leader.engines()[0].kill, "crash: the engine got signal 9")
        wait_for(lambda: not is_alive(theirs))  # A stand-in can restart between two heartbeats.
        wait_for(lambda: serves_with(follower, "second"))

        # Or, where the tests run as an orphaned job, it would be woken again at once.
        os.setpgid(follower.process.pid, 0)
        survives(
            lambda: follower.process.send_signal(signal.SIGSTOP),
            "node 1 is gone: it was silent for 4 s",
            lambda: follower.process.send_signal(signal.SIGCONT),
        )
        with contextlib.ExitStack() as stack:
            survives(
                follower.process.kill,
                "waiting for node 1",
                lambda: (
                    said(leader, "waiting for node 1")
                    and stack.enter_context(node(flags, 1, **more))
                ),
            )


def test_a_follower_outlives_its_leader_and_joins_the_next():
    with group() as (leader, follower, flags):
        leader.process.kill()
        wait_for(lambda: not follower.engines())
        assert follower.http.get("/health").status_code == 503
        with node(flags, 0) as again:
            again.wait_ready(60)
            wait_for(lambda: follower.http.get("/health").is_success)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--drafter", "none"], "with the drafter 'first', and node 1, with 'none', differ in"),
        (["--spec-tokens", 4], "differ in the lengths"),
        (["--tokenizer", SECRET], "differ in engine.tokenizer"),
    ],
)
def test_nodes_that_disagree_both_fail_and_name_the_difference(args, words):
    flags = node_flags()
    with node(flags, 1, *args) as follower, node(flags, 0) as leader:
        for each in (leader, follower):
            assert each.process.wait(30) == 2
            assert words in each.log
            assert SECRET not in each.log


def test_a_start_that_fails_on_a_follower_ends_every_node_with_the_cause(tmp_path):
    flags, engine = node_flags(), {"tensor_parallel_size": 2, "wait_for": str(tmp_path / "never")}
    with node(flags, 1, engine=engine) as follower, node(flags, 0, engine=engine) as leader:
        wait_for(follower.engines)[0].kill()
        for each in (leader, follower):
            assert each.process.wait(30) == 1
            assert "on node 1: the engine got signal 9" in each.log


@pytest.mark.parametrize(("rank", "words"), [(0, "node 1 did not join"), (1, "was not reached")])
def test_a_node_left_alone_gives_up_at_start_timeout(rank, words):
    with node(node_flags(), rank, start_timeout=1.5) as alone:
        assert alone.process.wait(30) == 1
        assert f"{words} within start_timeout" in alone.log


def test_a_serving_group_turns_strays_away_and_notices_nothing():
    with group({"NODE_SILENCE": "3"}) as (leader, _, flags):
        engines = leader.engines()
        with socket.create_connection(("127.0.0.1", flags[-1] + 1), 10) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
            # A random word, and nothing of the group's.
            assert stray.makefile("rb").read().split()[1:] == [b"refused"]
        with node(flags, 1) as twin, node(flags, 1, "--seed", 7) as other:
            assert (twin.process.wait(30), other.process.wait(30)) == (2, 2)
            assert "two nodes have --node-rank 1" in twin.log
            assert "differ in engine.seed" in other.log
        assert leader.engines() == engines


def test_a_node_needs_the_groups_key_and_one_with_another_changes_nothing():
    with group() as (leader, _, flags):
        engines = leader.engines()
        with node(flags, 1, env={"DRAFTGATE_PEER_KEY": "another"}) as stranger:
            wait_for(lambda: "another DRAFTGATE_PEER_KEY" in stranger.log)
            assert stranger.engines() == []
        unset = {"DRAFTGATE_PEER_KEY": ""}
        with serve(*flags, "--node-rank", 1, env=unset, wait=None, **settings()) as keyless:
            assert keyless.process.wait(30) == 2
            assert "needs DRAFTGATE_PEER_KEY" in keyless.log
        assert leader.engines() == engines and ask(leader).is_success
        assert "test-peer-key" not in json.dumps(ask(leader, act="echo").json())


def test_a_swap_or_a_reload_reaches_the_followers_or_is_refused_with_the_remedy():
    with group(theirs={"drafters": {"first": DRAFTERS["first"]}}) as (leader, follower, _):
        engines = leader.engines()
        refused = leader.change("m", drafter="second")
        assert code(refused) == (409, "nodes_disagree")
        assert "node 1 does not declare the drafter 'second'" in refused.text
        config = {"models": {"m": model(**settings(drafter="second"))}}
        assert code(refused := leader.reload(config)) == (422, "bad_config")
        assert "send it SIGHUP" in refused.text
        assert "restart of every node" in leader.reload({"models": {"n": model(**settings())}}).text
        assert leader.engines() == engines

        follower.rewrite(config)
        follower.process.send_signal(signal.SIGHUP)
        said(follower, "Reload done")
        wait_for(lambda: leader.reload(config, dry_run=True).is_success)
        assert leader.reload(config).status_code == 200
        wait_for(lambda: serves_with(follower, "second"))
        assert leader.change("m", drafter="first").status_code == 200
        wait_for(lambda: serves_with(follower, "first"))


def test_a_follower_that_fails_its_check_tells_the_leader():
    flags = node_flags()
    with node(flags, 0) as leader:
        said(leader, "waiting for node 1")
        with node(flags, 1, "--drafter", "eagle3") as follower:
            assert (leader.process.wait(30), follower.process.wait(30)) == (1, 1)
        assert "on node 1: the check failed" in leader.log


def test_a_needed_node_that_comes_back_with_another_config_ends_the_group():
    with group() as (leader, follower, flags):
        follower.process.kill()
        with node(flags, 1, "--seed", 7) as again:
            assert (leader.process.wait(30), again.process.wait(30)) == (2, 2)
        assert "nodes 0 and 1 differ in engine.seed" in leader.log


def test_a_follower_stopped_under_load_cuts_no_stream_and_costs_no_drafter():
    with group(max_restarts=0) as (leader, follower, flags):
        with in_flight(leader, stream=True, max_tokens=30, delay=0.1) as (stream,):
            follower.process.terminate()
            wait_for(lambda: leader.http.get("/ready").status_code == 503)
            with in_flight(leader) as (held,):
                assert len(events(stream.result())) == 31
                assert follower.process.wait(30) == 0
                with node(flags, 1, max_restarts=0) as again:
                    assert held.result().status_code == 200
                    assert "engine crash" not in leader.log
                    again.process.kill()
                    said(leader, "node 1 is gone")
        with node(flags, 1, max_restarts=0):
            assert wait_state(leader, "ready")["drafter"] == "first"


def test_the_fallback_to_no_drafter_reaches_the_followers():
    with group(max_restarts=0) as (leader, follower, _):
        follower.engines()[0].kill()
        said(leader, "trying without")
        assert wait_state(leader, "ready")["drafter"] == "none"
        wait_for(lambda: follower.http.get("/health").is_success)
        assert launched(follower)["speculation"] is None


def test_a_follower_that_is_told_to_stop_first_lets_the_leaders_requests_finish():
    with group() as (leader, follower, _):
        with in_flight(leader, max_tokens=30, delay=0.1) as (request,):
            follower.process.terminate()
            leader.process.terminate()
            assert request.result().status_code == 200
        assert (leader.process.wait(30), follower.process.wait(30)) == (0, 0)
        assert "engine crash" not in leader.log


@pytest.mark.parametrize(
    ("command", "models", "status", "words"),
    [
        ("check", {"a": {"engine": {"nnodes": 2}}}, 1, "2 nodes cannot share 1 GPU evenly"),
        ("check", {"a": {"engine": {"nnodes": 2}}, "b": {}}, 2, "is served alone"),
        ("check", {"a": {"drafter": {"method": "ngram", "engine": {"nnodes": 2}}}}, 2, "own `eng"),
        ("verify", {"a": {"engine": {"nnodes": 2}, "drafter": "ngram"}}, 2, "spans nodes"),
    ],
)
def test_what_cannot_span_nodes_is_refused_at_once(tmp_path, command, models, status, words):
    config = {"models": {name: {"model": TARGET, **each} for name, each in models.items()}}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    done = subprocess.run(
        [sys.executable, "-m", "draftgate", command, "--config", tmp_path / "c.yaml"],
        capture_output=True,
        text=True,
        env=harness.environment(),
    )
    assert done.returncode == status
    assert words in done.stdout + done.stderr


def test_nodes_whose_weights_differ_do_not_serve(tmp_path):
    flags, nodes = node_flags(), []
    with contextlib.ExitStack() as stack:
        for rank in (0, 1):
            (folder := tmp_path / str(rank)).mkdir()
            (folder / "model.safetensors").write_bytes(bytes([rank]) * 100_000)
            # One path, which leads each node to a folder of its own.
            env = harness.site(folder, f"import os; os.chdir({str(folder)!r})") | harness.COLD
            env["PYTHONPATH"] = str(harness.ROOT)
            nodes.append(stack.enter_context(node(flags, rank, env=env, model=".")))
        said(nodes[1], "model.safetensors is not node 0's")
        assert nodes[1].engines() == []
