"""Faults and swaps on real vLLM. The tests share one server, and the last one ends it."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness import is_alive, serve, wait_for
from tests.harness.mode import AS_ON_A_GPU
from tests.tiny import CHAT_PROMPT_END, ENGINE, checkpoint, greedy_text

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "temperature": 0}


@pytest.fixture(scope="module")
def gateway(vllm):
    drafters = {
        "lookup": {"method": "ngram", "num_speculative_tokens": 1},
        "small": {"model": str(checkpoint("draft_model")), "num_speculative_tokens": 1},
        "broken": {"model": str(checkpoint("wrong_width")), "num_speculative_tokens": 2},
    }
    model = {"model": str(checkpoint("target")), "drafters": drafters, "engine": ENGINE}
    config = {
        "models": {"m": {**model, "stall_timeout": 60 if AS_ON_A_GPU else 8, "max_restarts": 9}}
    }
    with serve(config, "--skip-check", "--shutdown-timeout", 300, vllm=vllm) as gateway:
        yield gateway


def stream(gateway, tokens):
    return gateway.client().chat.completions.create(**CHAT, max_tokens=tokens, stream=True)


def text(parts):
    return "".join(part.choices[0].delta.content or "" for part in parts)


def test_neither_a_removed_socket_folder_nor_sighup_costs_a_request(gateway):
    before, processes = gateway.model()["restarts"], gateway.descendants()
    under_way = stream(gateway, 200)
    folder = Path(gateway.engines()[0].cmdline()[-1]).parent
    assert sum(path.is_socket() for path in folder.iterdir()) > 1, "vLLM's are there too"
    shutil.rmtree(folder)
    for process in (gateway.process, *processes):
        process.send_signal(signal.SIGHUP)
    with ThreadPoolExecutor(8) as pool:  # More than there are connections to reuse.
        answers = list(pool.map(lambda _: gateway.text("a", 40), range(8)))
    assert answers == [greedy_text("a", 40)] * 8
    assert text(under_way) == greedy_text(CHAT_PROMPT_END, 200)
    assert gateway.model()["restarts"] == before
    assert all(map(is_alive, processes))


def answered(gateway, status):
    return sum(gateway.metrics().values("draftgate_requests_total", status=status))


def continued_streams(gateway):
    return sum(gateway.metrics().values("draftgate_streams_continued_total"))


def test_a_crash_or_a_stall_costs_no_stream_and_no_request(gateway):
    assert_survives(gateway, "core", signal.SIGKILL, "crash", "EngineCore died")
    assert_survives(gateway, "core", signal.SIGSTOP, "stall", "no progress within stall_timeout")
    assert_survives(gateway, "engine", signal.SIGKILL, "crash", "got signal 9, SIGKILL")


def test_a_signal_from_somebody_else_is_named_as_the_cause(gateway):
    gateway.engine_core().parent().terminate()
    wait_for(lambda: "got SIGTERM or SIGINT, and not from" in gateway.model()["last_error"], 60)
    assert gateway.text("a", 10) == greedy_text("a", 10)


def assert_survives(gateway, victim, blow, reason, cause):
    before, core = gateway.model()["restarts"], gateway.engine_core()
    engine = core.parent()
    failures, continued = answered(gateway, 502), continued_streams(gateway)
    under_way = stream(gateway, 900)
    core.send_signal(signal.SIGSTOP)  # So that both requests are still open when the blow comes.
    with ThreadPoolExecutor() as pool:
        unanswered = pool.submit(gateway.text, "a", 10)
        wait_for(lambda: gateway.model()["requests_in_flight"] == 2)
        assert gateway.metrics().get("vllm:generation_tokens_total") > 0
        (core if victim == "core" else engine).send_signal(blow)
        assert text(under_way) == greedy_text(CHAT_PROMPT_END, 900)
        assert unanswered.result() == greedy_text("a", 10)
    assert gateway.model()["restarts"] == {**before, reason: before[reason] + 1}
    assert cause in gateway.model()["last_error"]
    assert not is_alive(core)
    assert not is_alive(engine)
    assert answered(gateway, 502) == failures
    assert continued_streams(gateway) == continued + 1


@pytest.mark.gpu
def test_no_request_fails_in_a_swap_under_load(gateway):
    swapped = threading.Event()

    def load():
        served_by = []
        while len(served_by) < 2 or served_by[-1] != "small" or not swapped.is_set():
            parts = stream(gateway, 60)
            assert text(parts) == greedy_text(CHAT_PROMPT_END, 60)
            served_by.append(parts.response.headers["x-draftgate-drafter"])
            if swapped.is_set() and gateway.model()["drafter"] != "small":
                break
        return served_by

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        wait_for(lambda: gateway.model()["requests_in_flight"] == 4)
        try:
            assert gateway.change("m", drafter="small").status_code == 200
        finally:
            swapped.set()
        assert [(c.result()[0], c.result()[-1]) for c in clients] == [("lookup", "small")] * 4


def test_a_swap_to_a_broken_drafter_is_undone(gateway):
    before = gateway.model()["drafter"]
    response = gateway.change("m", drafter="broken")
    assert response.status_code == 502
    assert "Error" in response.json()["error"]["message"]
    assert (gateway.model()["state"], gateway.model()["drafter"]) == ("ready", before)
    assert gateway.text("a", 10) == greedy_text("a", 10)


def test_sigterm_lets_eight_streams_complete(gateway):
    processes = gateway.descendants()
    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(lambda _: stream(gateway, 400), range(8)))
        assert gateway.model()["requests_in_flight"] == 8
        # To every process, as systemd sends it.
        for process in (gateway.process, *processes):
            process.terminate()
        assert list(pool.map(text, streams)) == [greedy_text(CHAT_PROMPT_END, 400)] * 8
    assert gateway.process.wait(60) == 0
    assert not any(map(is_alive, processes))
