"""What one client sends or leaves unread must not fail the others."""

import contextlib
import json
import re

import psutil
import pytest

from tests.faults.support import ask, code, in_flight, post, raw, serve, wait_state
from tests.harness import wait_for

MIB = 2**20
LIMITS = {"max_buffered_bytes": 64 * MIB, "max_json_values": 1000, "max_sequences": 12}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n"


@pytest.fixture(scope="module")
def gateway():
    with serve(server=LIMITS) as gateway:
        yield gateway


@pytest.fixture(autouse=True)
def nothing_stays_counted(gateway):
    yield
    wait_for(lambda: held(gateway) == 0)


def held(gateway):
    return gateway.metrics().get("draftgate_buffered_bytes")


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(2**16), b""))


def is_full(response):
    return (*code(response), response.headers["retry-after"]) == (503, "buffers_full", "2")


@pytest.mark.parametrize("start", [HEAD, CHUNKED + b"\r\n1\r\n{\r\n0\r\n"], ids=["head", "trailer"])
@pytest.mark.parametrize(
    ("endless", "limit"),
    [(b"a:b\r\n" * 300, b"h11_max_header_count"), (b"a:" + b"b" * 2**23, b"incomplete_event_size")],
    ids=["many", "long"],
)
def test_headers_are_limited_as_they_arrive(gateway, start, endless, limit):
    with raw(gateway, start) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(endless)
        answer = connection.recv(1000)
    assert answer.startswith(b"HTTP/1.1 400")
    assert limit in answer


def test_unfinished_headers_count_as_held(gateway):
    with raw(gateway, HEAD + b"a:" + b"b" * 3 * MIB):
        wait_for(lambda: held(gateway) > 3 * MIB)


def test_unfinished_headers_leave_room_for_everything_else(gateway):
    head = HEAD + b"a:" + b"b" * 3 * MIB
    with raw(gateway, head):
        wait_for(lambda: held(gateway) > 3 * MIB)
        with raw(gateway, HEAD) as second:
            with contextlib.suppress(ConnectionError):
                second.sendall(head[len(HEAD) :])
            assert b"buffers_full" in second.recv(1000)
        assert ask(gateway, prompt="x" * 40 * MIB).is_success


def test_a_finished_head_counts_while_its_body_is_awaited(gateway):
    with raw(gateway, HEAD + b"Content-Length: 9\r\nA: " + b"b" * 30_000 + b"\r\n\r\n"):
        wait_for(lambda: held(gateway) >= 30_000)


def test_a_stream_that_is_not_read_counts_and_is_dropped_when_there_is_no_room():
    stream = post({"stream": True, "size": 3000, "max_tokens": 10**6})
    with serve(server={"max_buffered_bytes": 4 * MIB}) as gateway, contextlib.ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(raw(gateway, stream))
        wait_for(lambda: gateway.metrics().get("draftgate_requests_total", status=499))
        wait_for(lambda: held(gateway) > 2 * MIB)
        assert ask(gateway).is_success


def test_a_flood_of_pipelined_requests_is_answered_in_part_and_closed(gateway):
    with raw(gateway, b"GET /live HTTP/1.1\r\nHost: x\r\n\r\n" * 1000) as connection:
        answers = read_all(connection).split(b"HTTP/1.1 ")[1:]
    assert 64 <= len(answers) < 1000
    assert all(answer.startswith(b"200") for answer in answers)
    assert b"connection: close" in answers[-1]


def test_uploads_past_the_total_are_refused_and_small_requests_pass(gateway):
    upload = post({"prompt": "x" * 27 * MIB}, missing=1)
    with raw(gateway, upload), raw(gateway, upload):
        wait_for(lambda: held(gateway) > 54 * MIB)
        assert is_full(ask(gateway, prompt="x" * 4 * MIB))
        assert is_full(gateway.http.post("/v1/completions", content=iter([b" " * MIB] * 4)))
        assert ask(gateway, prompt="x" * 10_000).is_success
        assert ask(gateway, stream=True, delay=0.01).text.endswith("[DONE]\n\n")
    wait_for(lambda: held(gateway) == 0)
    body = {"act": "echo", "prompt": "é" * MIB, "model": "m"}
    assert ask(gateway, **body).json()["body"] == body


def test_a_promise_of_bytes_holds_no_room(gateway):
    with raw(gateway, post({}, missing=50 * MIB)):
        wait_for(lambda: 0 < held(gateway) < 100)
        assert ask(gateway, prompt="x" * 10 * MIB).is_success


def test_refused_bodies_are_freed_at_once(gateway):
    memory = psutil.Process(gateway.process.pid).memory_info
    before = memory().rss
    for ending in (b'"}', b'", "n": 99, "model": "m"}', b'"') * 3:
        body = b'{"model": "nope", "prompt": "' + b"x" * 40 * MIB + ending
        assert gateway.http.post("/v1/completions", content=body).is_client_error
    assert memory().rss - before < 100 * MIB


@pytest.mark.parametrize(
    "body", [{"prompt": "x" * 60 * MIB}, {"size": 60 * MIB}], ids=["body", "answer"]
)
def test_what_can_never_fit_is_not_worth_sending_again(gateway, body):
    assert code(ask(gateway, **body)) == (413, "larger_than_buffers")


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_not_read_counts_until_it_is(gateway, stream):
    large = {"size": 40 * MIB, "stream": stream, "max_tokens": 1}
    with raw(gateway, post(large)):
        wait_for(lambda: held(gateway) > 40 * MIB)
        assert is_full(ask(gateway, **large))
        assert ask(gateway).is_success
    wait_for(lambda: held(gateway) == 0)
    assert ask(gateway, **large).text.count("x") >= 40 * MIB


def test_requests_held_in_a_restart_count():
    with serve(server=LIMITS, env={"FIRST_BACKOFF": "60"}) as gateway:
        gateway.engines()[0].kill()
        wait_state(gateway, "restarting")
        with in_flight(gateway, 2, prompt="x" * 27 * MIB):
            assert is_full(ask(gateway, prompt="x" * 4 * MIB))


@pytest.mark.parametrize("field", ["unknown", "vllm_xargs", "request_id"])
@pytest.mark.parametrize("value", [0, float("nan")])
def test_values_are_limited_wherever_they_are(gateway, field, value):
    def send(values):
        return gateway.http.post("/v1/completions", content=json.dumps({field: [value] * values}))

    assert send(946).is_success
    assert code(send(947)) == (400, "too_many_values")


@pytest.mark.parametrize(
    "more", [{}, {"use_beam_search": True}, {"top_p": float("nan")}], ids=["plain", "beams", "nan"]
)
@pytest.mark.parametrize(
    ("field", "one"), [("prompt", "a,b"), ("prompt", [1, 2]), ("prompt_embeds", "")]
)
def test_prompts_times_n_are_limited(gateway, field, one, more):
    def send(prompts, n):
        body = json.dumps({field: [one] * prompts, "n": n, **more})
        return gateway.http.post("/v1/completions", content=body)

    assert send(4, 3).is_success
    for prompts, n in ((13, None), (4, 4), (4, "4"), (1, 13)):
        assert code(send(prompts, n)) == (400, "too_many_sequences")


def test_token_ids_are_one_prompt(gateway):
    assert ask(gateway, prompt=list(range(500)), n=12).is_success


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_request_for_http2_is_answered_over_http1(gateway, chunked, apart):
    body = b'{"act": "echo", "prompt": "through"}'
    head = CHUNKED if chunked else HEAD + b"Content-Length: %d\r\n" % len(body)
    head += b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n"
    body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body) if chunked else body
    last = b"GET /live HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
    with raw(gateway, head if apart else head + body + head + body + last) as connection:
        if apart:
            gateway.http.get("/live")
            connection.sendall(body + head + body + last)
        answers = read_all(connection)
    assert re.findall(rb"HTTP/1.1 (\d+)", answers) == [b"200"] * 3
    assert answers.count(b'"prompt": "through"') == 2
    assert b"http2-settings" not in answers
    assert "upgrade" not in gateway.log.lower()
