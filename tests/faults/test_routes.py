"""vLLM's other routes, each by the rules of its class."""

import time

import pytest

from draftgate.config.vllm.facts import known
from draftgate.gateway.relay.routes import CONTROL_PATHS
from tests.faults.support import DRAFTERS, TARGET, ask, code, in_flight, model, serve, wait_state
from tests.harness import wait_for
from tests.harness.routes import is_classed

EMBEDS = {"tasks": ["embed"], "routes": ["POST /v1/embeddings", "POST /pooling", "GET /load"]}
FORM = {"files": {"file": ("a.wav", b"\r\n--\xff" * 1000)}}


@pytest.fixture(scope="module")
def gateway():
    models = {
        "m": model(
            drafters=DRAFTERS, stall_timeout=0.5, engine={"lora_modules": [f"sql={TARGET}"]}
        ),
        "plain": model(),
        "embedder": model(engine=EMBEDS),
    }
    server = {"max_sequences": 3, "max_n": 2, "max_body_bytes": 2**17}
    with serve(models=models, server=server, env={"DRAFTGATE_API_KEY": "k"}) as gateway:
        gateway.http.headers["Authorization"] = "Bearer k"
        yield gateway


@pytest.mark.parametrize("facts", known(), ids=lambda facts: facts.version)
def test_every_route_of_a_supported_vllm_has_a_class(facts):
    assert len(facts.routes) > 60
    assert [name for name in facts.routes if not is_classed(name)] == []


def test_each_class_needs_its_key(gateway):
    def status(method, path, key):
        headers = {"Authorization": f"Bearer {key}"}
        return gateway.http.request(method, f"{path}?model=m", headers=headers).status_code

    wrong = {"Authorization": "Bearer wrong"}
    assert all(gateway.http.request(m, "/ping", headers=wrong).is_success for m in ("GET", "POST"))
    assert [status("GET", "/load", key) for key in ("wrong", "k")] == [401, 200]
    for path in (*CONTROL_PATHS, "/sleep/", "/sleep%0A"):
        assert [status("POST", path, key) for key in ("wrong", "k")] == [401, 403], path
    assert gateway.admin("/reset_prefix_cache", model="m").is_success


def test_the_query_names_the_model_and_the_rest_of_it_is_passed_on(gateway):
    answer = gateway.admin("/reset_prefix_cache", model="plain", tags=["a&b", "é"]).json()
    assert (answer["model"], answer["target"]) == (
        "plain",
        "/reset_prefix_cache?tags=a%26b&tags=%C3%A9",
    )
    assert ask(gateway, "/v1/embeddings?model=embedder", input="a").json()["model"] == "embedder"
    refused = gateway.http.get("/load")
    assert code(refused) == (400, "model_required") and "?model=" in refused.text


def test_a_route_that_a_model_lacks_gets_what_it_offers(gateway):
    refused = ask(gateway, "/v1/chat/completions", model="embedder")
    assert code(refused) == (404, "route_not_offered")
    assert "It offers: /v1/embeddings, /pooling." in refused.text
    assert "VLLM_SERVER_DEV_MODE=1" in gateway.admin("/sleep", model="embedder").text
    entry = gateway.model("embedder")
    assert (entry["tasks"], entry["routes"]) == (["embed"], ["/v1/embeddings", "/pooling", "/load"])


def test_the_limits_see_the_n_of_a_request_for_tokens(gateway):
    refused = ask(gateway, "/inference/v1/generate", model="m", sampling_params={"n": 3})
    assert code(refused) == (400, "n_too_large")


def test_a_sleep_that_would_discard_the_weights_is_refused(gateway):
    assert code(gateway.admin("/sleep", model="m", level=2)) == (400, "invalid_request")


@pytest.mark.parametrize(
    ("route", "field", "one"),
    [
        ("/v1/embeddings", "input", [1, 2]),
        ("/rerank", "documents", "a"),
        ("/score", "text_2", "a"),
        ("/v1/chat/completions/batch", "messages", [{"role": "user"}]),
    ],
)
def test_the_limits_hold_on_every_inference_route(gateway, route, field, one):
    assert ask(gateway, route, model="plain", **{field: [one] * 3}).is_success
    assert code(ask(gateway, route, model="plain", **{field: [one] * 4})) == (
        400,
        "too_many_sequences",
    )


def test_a_form_is_routed_by_its_model_and_arrives_whole(gateway):
    def send(**options):
        return gateway.http.post("/v1/audio/transcriptions", **options)

    response = send(data={"model": "plain"}, **FORM)
    seen, sent = response.json(), int(response.request.headers["content-length"])
    assert (seen["model"], seen["type"], seen["size"]) == ("plain", "multipart/form-data", sent)
    assert code(send(**FORM)) == (400, "model_required")
    assert code(send(data={"model": "plain", "n": 3}, **FORM)) == (400, "n_too_large")
    assert code(send(data={"a": ["1"] * 1000}, **FORM)) == (400, "too_many_values")
    assert code(send(files={"file": bytes(2**17)})) == (413, "body_too_large")
    assert code(send(json={"model": "plain"})) == (400, "invalid_form")
    cut = {"Content-Type": "multipart/form-data; boundary=b"}
    assert code(send(content=b"--b\r\nContent-Disposition", headers=cut)) == (400, "invalid_form")


def test_a_stored_response_is_asked_of_the_engine_that_holds_it(gateway):
    assert ask(gateway, "/v1/responses", model="plain", request_id="resp é?").is_success
    answers = [
        gateway.http.get("/v1/responses/resp%20%C3%A9%3F"),
        gateway.http.post("/v1/responses/resp%20%C3%A9%3F/cancel"),
        ask(gateway, "/v1/responses", previous_response_id="resp é?"),
    ]
    assert [answer.json()["model"] for answer in answers] == ["plain"] * 3
    assert code(gateway.http.get("/v1/responses/gone")) == (404, "response_not_found")
    assert "resp%20" not in gateway.metrics().text


def test_a_sleeping_engine_is_not_a_stalled_one(gateway):
    before = gateway.model("m")["restarts"]
    assert gateway.admin("/sleep", model="m").is_success
    with in_flight(gateway, model="m") as [waiting]:
        time.sleep(1.5)
        assert gateway.model("m")["sleeping"] and not waiting.done()
        assert gateway.admin("/wake_up", model="m").is_success
        assert waiting.result().is_success
    assert gateway.model("m")["restarts"] == before


def test_a_sleeping_engine_is_swapped_stays_asleep_and_can_be_woken_with_a_full_queue():
    with serve(max_queued_requests=1, drafters=DRAFTERS) as gateway:
        assert gateway.admin("/sleep").is_success
        with in_flight(gateway) as [waiting]:
            assert code(ask(gateway)) == (503, "queue_full")
            assert gateway.change("m", drafter="none").json()["sleeping"] and not waiting.done()
            assert gateway.admin("/wake_up").is_success
            assert waiting.result().is_success
        assert wait_state(gateway, "ready")["drafter"] == "none"


def test_a_closed_route_says_so_and_a_trailing_slash_lists_the_models(gateway):
    assert "keeps it closed" in gateway.http.get("/server_info").text
    assert gateway.http.get("/v1/models/").json() == gateway.http.get("/v1/models").json()


def test_an_adapter_is_routed_by_its_name_and_outlives_its_engine(gateway, tmp_path):
    def load(name, path=tmp_path, **params):
        body = {"lora_name": name, "lora_path": str(path)}
        return gateway.admin("/v1/load_lora_adapter", json=body, **params)

    def adapters():
        return gateway.http.get("/load?model=m").json()["adapters"]

    assert code(load("new")) == (400, "model_required")
    assert code(load("plain", model="m")) == code(load("sql", model="plain")) == (409, "name_taken")
    assert load("new", tmp_path / "absent", model="m").status_code == 404
    assert code(ask(gateway, model="new")) == (404, "model_not_found")
    assert load("new", model="m").is_success
    assert ask(gateway, model="new").json()["model"] == "m"
    assert gateway.admin("/v1/unload_lora_adapter", json={"lora_name": "sql"}).is_success

    assert gateway.change("m", drafter="second").is_success
    assert adapters() == {"new": str(tmp_path)}
    ask(gateway, model="m", act="crash_midway", stream=True)
    assert adapters() == {"new": str(tmp_path)}
    names = [card["id"] for card in gateway.http.get("/v1/models").json()["data"]]
    assert names == ["m", "new", "plain", "embedder"]

    tmp_path.rmdir()
    assert gateway.change("m", drafter="first").is_success
    wait_for(lambda: "the adapter 'new'" in str(wait_state(gateway, "ready")["warnings"]))
    assert code(ask(gateway, model="new")) == (404, "model_not_found")
    assert "new" not in [card["id"] for card in gateway.http.get("/v1/models").json()["data"]]
    assert gateway.admin("/v1/unload_lora_adapter", json={"lora_name": "new"}).is_success
    assert "the adapter 'new'" not in str(gateway.model("m")["warnings"])
