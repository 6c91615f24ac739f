"""One model on two nodes, which are two servers on loopback. They share one group, in order."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.harness import is_alive, node_flags, serve, wait_for
from tests.real.cycle import FORKED_WORKERS
from tests.tiny import FIVE, greedy_text

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

UNBOUND = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}


@pytest.fixture(scope="module")
def nodes():
    config = {"models": {"m": FIVE["eagle3"].model(candidate_lengths=[0, 1, 3])}}
    flags = (*node_flags(), "--tensor-parallel-size", 2)
    follows = ("--node-rank", 1, "--headless")
    with (
        serve(config, *flags, *follows, env=UNBOUND, wait="listening") as follower,
        serve(config, *flags, "--node-rank", 0, env=UNBOUND | FORKED_WORKERS) as leader,
    ):
        yield leader, follower


def worker(node):
    (found,) = [p for p in node.descendants() if is_alive(p) and "Worker" in p.name()]
    return found


def drafted(leader, tokens):
    """The drafts, their tokens and those accepted, for one greedy answer."""
    names = [f"draftgate_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")]
    before = leader.metrics()
    assert leader.text("a", tokens) == greedy_text("a", tokens)
    after = leader.metrics()
    return [after.get(name) - before.get(name) for name in names]


def test_auto_gives_the_text_of_one_node_with_a_worker_on_each(nodes):
    leader, follower = nodes
    view = leader.model()
    assert (view["num_speculative_tokens"], view["candidate_lengths"]) == ("auto", [0, 1, 3])
    assert [warning for warning in view["warnings"] if "names no taps" not in warning] == []
    assert worker(leader) != worker(follower)
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda prompt: leader.text(prompt, 60), "abcd"))
    assert texts == [greedy_text(prompt, 60) for prompt in "abcd"]
    wait_for(lambda: follower.http.get("/health").is_success)
    assert follower.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503


def test_every_port_listens_on_the_nodes_address_alone(nodes):
    processes = [
        p for node in nodes for p in (psutil.Process(node.process.pid), *node.descendants())
    ]
    sockets = [each for p in processes if is_alive(p) for each in p.net_connections("tcp")]
    listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    assert len(listening) > 5
    assert [each for each in listening if not each.ip.endswith("127.0.0.1")] == []


@pytest.mark.parametrize("length", [0, 1, 3])
def test_the_length_changes_live_and_drafts_are_accepted(nodes, length):
    leader, _ = nodes
    assert leader.change("m", num_speculative_tokens=length).status_code == 200
    drafts, tokens, accepted = drafted(leader, 40)
    assert tokens == length * drafts
    assert accepted > tokens / 2 if length else drafts == 0
    assert sum(leader.model()["restarts"].values()) == 0


def test_a_worker_killed_on_the_follower_costs_no_request(nodes):
    leader, follower = nodes
    victim = worker(follower)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(leader.text, "a", 250)
        wait_for(lambda: leader.model()["requests_in_flight"])
        victim.kill()
        killed = time.monotonic()
        wait_for(lambda: leader.model()["state"] == "restarting", 30)
        print(f"the leader knew after {time.monotonic() - killed:.1f} s")
        assert answer.result() == greedy_text("a", 250)
    drafts, tokens, accepted = drafted(leader, 40)
    assert tokens == 3 * drafts > accepted > tokens / 2


def test_an_idle_leader_learns_of_a_dead_worker_too(nodes):
    leader, follower = nodes
    worker(follower).kill()
    killed = time.monotonic()
    wait_for(lambda: "on node 1: a worker of vLLM's died" in leader.log, 30)
    print(f"the leader knew after {time.monotonic() - killed:.1f} s")
