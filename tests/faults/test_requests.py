import codecs
import json
import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.faults.support import DRAFTERS, ask, code, events, model, post, raw, serve
from tests.harness import wait_for

ODD = 'org/"odd" \\ model é'
LIMITS = {"max_body_bytes": 2**20, "max_json_depth": 20, "max_n": 4, "client_timeout": 2}
LIMITS["h11_max_incomplete_event_size"] = 4096
OWNERS = {"m": "m", "alias": "m", "sql": "m", ODD: ODD}


@pytest.fixture(scope="module")
def gateway():
    models = {
        "m": model(aliases=["alias"], engine={"lora_modules": ["sql=/x"]}, drafters=DRAFTERS),
        ODD: model(per_request_length=True, drafters={"é\u4e2d": DRAFTERS["first"]}),
    }
    with serve(models=models, server={**LIMITS, "log_interval": 0.2}) as gateway:
        yield gateway


def engine_holds(gateway):
    return gateway.metrics().get("vllm:num_requests_running")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150)
@given(st.sampled_from(list(OWNERS)) | json_values, json_values)
def test_a_request_reaches_the_model_it_names_unchanged_or_no_model(gateway, name, extra):
    body = json.dumps({"model": name, "act": "echo", "extra": extra})
    response = gateway.http.post("/v1/completions", content=body)
    if isinstance(name, str) and name in OWNERS:
        assert response.json()["model"] == OWNERS[name]
        assert json.dumps(response.json()["body"]) == body
    else:
        assert response.status_code == (404 if isinstance(name, str) and name else 400)
        assert all(offered in response.json()["error"]["message"] for offered in OWNERS)
    assert {s.labels.get("model_name", "") for s in gateway.metrics().samples} <= {"", "m", ODD}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content_type", ["", "application/x-www-form-urlencoded"])
def test_a_body_is_json_whatever_its_type_or_bom(gateway, encoding, content_type):
    body = '{"model": "m",\r\n "act": "echo", "prompt": "é"}\r\n'.encode(encoding)
    headers = {"Content-Type": content_type} if content_type else {}
    seen = gateway.http.post("/v1/completions", content=body, headers=headers).json()
    assert seen["body"]["prompt"] == "é"
    assert seen["headers"]["content-type"] == "application/json"


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{'a': 1}", b'{"a": "\xff"', codecs.BOM_UTF16 + b"{"]
)
def test_a_body_that_is_no_json_object_gets_a_400(gateway, body):
    assert code(gateway.http.post("/v1/completions", content=body)) == (400, "invalid_json")


def test_limits_are_enforced_at_their_edge(gateway):
    def nested(depth):
        return json.loads("[" * depth + "]" * depth)

    assert ask(gateway, model="m", n=4, deep=nested(19), prompt="[" * 500_000).is_success
    assert code(ask(gateway, model="m", deep=nested(20))) == (400, "json_too_deep")
    assert code(ask(gateway, model="m", prompt="x" * 2**20)) == (413, "body_too_large")
    for n in (5, "5", 5.0, 10**400):
        assert code(ask(gateway, model="m", n=n)) == (400, "n_too_large")
    chunked = gateway.http.post("/v1/completions", content=(b" " * 2**16 for _ in range(17)))
    assert code(chunked) == (413, "body_too_large")


def test_headers_cannot_grow_without_bound(gateway):
    many = {f"x-{number}": "1" for number in range(300)}
    assert gateway.http.get("/live", headers=many).status_code == 400
    with raw(gateway, b"GET /live HTTP/1.1\r\nX: " + b"x" * 5000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_request_may_lower_its_length_only_where_allowed(gateway):
    def with_length(name, length):
        return ask(gateway, model=name, vllm_xargs={"num_speculative_tokens": length})

    assert with_length(ODD, 0).is_success
    assert code(with_length("m", 0)) == (400, "per_request_length_off")
    for bad in (-1, 1.5, "2", True, None, [1], 10**30):
        assert code(with_length(ODD, bad)) == (400, "invalid_length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_engine_slot(gateway, stream):
    with raw(gateway, post({"model": "m", "stream": stream, "max_tokens": 9999, "delay": 0.1})):
        wait_for(lambda: engine_holds(gateway) == 1)
    wait_for(lambda: engine_holds(gateway) == 0)
    assert gateway.metrics().get("draftgate_requests_total", model_name="m", status=499) >= 1


def test_a_client_that_stops_reading_costs_little_memory_and_is_dropped(gateway):
    memory = psutil.Process(gateway.process.pid).memory_info
    before = memory().rss
    flood = post({"model": "m", "stream": True, "size": 2**16, "max_tokens": 10**5})
    with raw(gateway, flood) as slow:
        wait_for(lambda: gateway.model("m")["requests_in_flight"] == 1)
        time.sleep(1)
        assert len(events(ask(gateway, model="m", stream=True, max_tokens=5))) == 6
        assert memory().rss - before < 20 * 2**20
        wait_for(lambda: gateway.model("m")["requests_in_flight"] == 0)
        held = psutil.Process(gateway.process.pid).net_connections("tcp")
        assert slow.getsockname() not in [connection.raddr for connection in held]
    assert "without completing" not in gateway.log


def test_a_connection_that_sends_half_a_head_is_dropped(gateway):
    with raw(gateway, b"GET /live HTTP/1.1\r\nHo") as connection:
        assert connection.recv(100) == b""


def test_a_body_that_never_arrives_times_out(gateway):
    with raw(gateway, post({"model": "m"}, missing=5)) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    "path", ["/invocations", "/collective_rpc", "/draftgate/length", "/update_weights"]
)
def test_nothing_else_of_the_engine_is_reachable(gateway, path):
    assert code(ask(gateway, path, model="m")) == (404, "unknown_route")


def test_names_stay_text_in_models_headers_and_labels(gateway):
    assert [card["id"] for card in gateway.http.get("/v1/models").json()["data"]] == list(OWNERS)
    assert gateway.http.get(f"/v1/models/{ODD}").json()["id"] == ODD
    assert ask(gateway, model=ODD).headers["x-draftgate-drafter"] == "%C3%A9%E4%B8%AD"
    metrics = gateway.metrics()
    assert metrics.get("draftgate_acceptance_rate", model_name=ODD, drafter="é\u4e2d") == 0.5
    assert metrics.get("vllm:num_requests_running", model_name=ODD) == 0
    assert metrics.text.count("# TYPE vllm:num_requests_running") == 1


def test_a_busy_model_gets_a_line_in_the_log(gateway):
    ask(gateway, model="m", max_tokens=10)
    assert wait_for(
        lambda: "tokens/s, acceptance rate 50%, mean accepted length 2.00" in gateway.log
    )


def test_a_request_id_is_passed_on_or_made_and_logged(gateway):
    passed = ask(gateway, model="m", act="echo", headers={"X-Request-Id": "trace-1"})
    assert passed.headers["x-request-id"] == passed.json()["headers"]["x-request-id"] == "trace-1"
    made = ask(gateway, model="nope", headers={"X-Request-Id": "a b"}).headers["x-request-id"]
    assert len(made) == 32
    wait_for(lambda: "model=m id=trace-1" in gateway.log and f"id={made}" in gateway.log)
