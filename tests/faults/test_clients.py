"""What real clients send and expect: compressed bodies, HEAD, and errors in their API's shape."""

import gzip
import json
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from anthropic.types import ErrorResponse
from openai.types.responses import ResponseErrorEvent

from draftgate.gateway.body.encodings import zstd
from tests.faults.support import code, events, raw, serve
from tests.harness import wait_for

COMPRESS = {"gzip": gzip.compress, "zstd": zstd.compress}
KEY, LIMIT = "a-key-for-the-clients-tests", 2**23
HELLO = {"max_tokens": 5, "messages": [{"role": "user", "content": "Hello"}]}
each_encoding = pytest.mark.parametrize("encoding", COMPRESS)


@pytest.fixture(scope="module")
def gateway():
    server = {"max_body_bytes": LIMIT, "h11_max_header_count": 40}
    with serve(server=server, env={"DRAFTGATE_API_KEY": KEY}) as gateway:
        gateway.http.headers["X-Api-Key"] = KEY
        yield gateway


def claude(gateway, key=KEY):
    return anthropic.Anthropic(base_url=gateway.url, api_key=key, max_retries=0)


def send(gateway, content, encoding):
    headers = {"Content-Encoding": encoding}
    return gateway.http.post("/v1/completions", content=content, headers=headers)


def body_of(size):
    empty = json.dumps({"act": "echo", "prompt": ""})
    return json.dumps({"act": "echo", "prompt": "x" * (size - len(empty))}).encode()


@each_encoding
@pytest.mark.parametrize("size", [100, LIMIT])
def test_the_engine_gets_a_compressed_body_plain(gateway, encoding, size):
    seen = send(gateway, COMPRESS[encoding](body_of(size)), encoding).json()
    assert seen["body"] == {"model": "m", **json.loads(body_of(size))}
    assert "content-encoding" not in seen["headers"]


@each_encoding
def test_the_limit_on_a_body_is_on_its_decoded_size(gateway, encoding):
    refusal = send(gateway, COMPRESS[encoding](body_of(LIMIT + 1)), encoding)
    assert code(refusal) == (413, "body_too_large")
    assert f"Decoded from {encoding}" in refusal.text


@each_encoding
def test_a_body_that_would_grow_to_gigabytes_takes_no_memory(gateway, encoding):
    def peak():
        status = Path(f"/proc/{gateway.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    huge = COMPRESS[encoding](bytes(2**24)) * 256
    before = peak()
    assert code(send(gateway, huge, encoding)) == (413, "body_too_large")
    assert peak() - before < 2**25
    wait_for(lambda: gateway.metrics().get("draftgate_buffered_bytes") < 2**12)


def test_the_decoded_size_counts_against_the_buffers():
    with serve(server={"max_buffered_bytes": 2**20}) as gateway:
        assert send(gateway, gzip.compress(body_of(2**18)), "gzip").is_success
        refusal = send(gateway, gzip.compress(body_of(2**20)), "gzip")
        assert code(refusal) == (413, "larger_than_buffers")


def test_another_encoding_gets_415_with_its_name_and_a_damaged_body_400(gateway):
    refusal = send(gateway, b"{}", "br")
    assert code(refusal) == (415, "unsupported_encoding") and "'br'" in refusal.text
    assert refusal.headers["Accept-Encoding"] == "gzip, zstd"
    assert code(send(gateway, b"{}", "gzip")) == (400, "invalid_encoding")


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/live",
        "/health",
        "/ready",
        "/health_generate",
        "/ping",
        "/version",
        "/ready?model=gone",
    ],
)
def test_head_is_answered_as_get_is(gateway, path):
    head, get = gateway.http.head(path), gateway.http.get(path)
    assert head.status_code == get.status_code == (404 if "gone" in path else 200)
    assert head.content == b""
    for name in ("Content-Type", "Content-Length"):
        assert head.headers[name] == get.headers[name]
    assert httpx.head(gateway.url + path).status_code == (401 if "gone" in path else 200)


@pytest.mark.parametrize(
    ("key", "fields", "raised", "kind", "own_code"),
    [
        ("wrong", {}, anthropic.AuthenticationError, "authentication_error", "invalid_api_key"),
        (KEY, {"model": "gone"}, anthropic.NotFoundError, "not_found_error", "model_not_found"),
        (
            KEY,
            {"system": "x" * LIMIT},
            anthropic.RequestTooLargeError,
            "request_too_large",
            "body_too_large",
        ),
        (
            KEY,
            {"extra_headers": {f"x-{number}": "1" for number in range(50)}},
            anthropic.BadRequestError,
            "invalid_request_error",
            "too_many_headers",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anthropics_sdk_reads_our_errors(gateway, key, fields, raised, kind, own_code):
    with pytest.raises(raised) as caught:
        claude(gateway, key).messages.create(**{"model": "m", **HELLO, **fields})
    error = caught.value
    assert (error.body["type"], error.type, error.body["error"]["code"]) == (
        "error",
        kind,
        own_code,
    )
    assert error.request_id == error.body["request_id"] == error.response.headers["x-request-id"]


def test_an_answer_on_anthropics_route_has_the_id_that_the_log_has(gateway):
    answer = gateway.http.post("/v1/messages", json={"model": "m", **HELLO})
    assert answer.is_success and answer.headers["request-id"] == answer.headers["x-request-id"]
    wait_for(lambda: f"id={answer.headers['request-id']}" in gateway.log)


def test_openais_sdk_reads_our_errors(gateway):
    with pytest.raises(openai.NotFoundError) as caught:
        gateway.client(KEY).responses.create(model="gone", input="Hello")
    error = caught.value
    assert (error.code, error.param) == ("model_not_found", "model") and error.request_id
    assert error.response.json().keys() == {"error"}


def test_an_error_on_coheres_route_has_its_message_and_id(gateway):
    refusal = gateway.http.post("/cohere/v2/chat", json={"model": "gone"})
    assert "'gone'" in refusal.json()["message"]
    assert refusal.json()["id"] == refusal.headers["x-request-id"]


def test_what_is_no_http_at_all_still_gets_an_error(gateway):
    with raw(gateway, b"\x16\x03\x01") as connection:
        assert b"invalid_http" in connection.recv(4096)


def test_a_stream_that_is_cut_short_ends_as_each_api_ends_one():
    def cut(*given):
        gateway.wait_ready()
        lines = [f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in given]
        return {"act": "crash_midway", "events": lines}

    with serve() as gateway:
        stream = claude(gateway).messages.create(
            model="m", **HELLO, stream=True, extra_body=cut({"type": "ping"})
        )
        with pytest.raises(anthropic.APIStatusError) as caught:
            list(stream)
        said = ErrorResponse.model_validate(caught.value.body)
        assert said.error.type == "api_error" and said.request_id == caught.value.request_id

        delta = {"type": "response.output_text.delta", "delta": '"sequence_number": 90'}
        given = [{**delta, "sequence_number": number} for number in (6, 7)]
        body = {"model": "m", "stream": True, **cut(*given)}
        last = events(gateway.http.post("/v1/responses", json=body))[-1]
        event = ResponseErrorEvent.model_validate(last)
        assert (event.sequence_number, event.code) == (8, "engine_failed")

        stream = gateway.client().responses.create(model="m", stream=True, extra_body=cut(*given))
        with pytest.raises(openai.APIError, match="incomplete"):
            list(stream)

        body = {"model": "m", "stream": True, **cut({"type": "message-start"})}
        *_, last, done = events(gateway.http.post("/cohere/v2/chat", json=body))
        assert (last["type"], last["delta"]["finish_reason"]) == ("message-end", "ERROR")
        assert done == "[DONE]"
