"""Several keys on one server: what each may see, and what each is sure to get."""

import contextlib
import json
import re

import pytest

from draftgate.gateway.relay.routes import RELAYED
from tests.faults.support import DRAFTERS, TARGET, ask, code, in_flight, model, post, raw, serve
from tests.harness import Metrics, key_file, key_of, wait_for

MIB = 2**20
HIDDEN = ("hidden-model", "hidden-alias", "hidden-adapter", "hidden-drafter")

# What keeps two tenants apart on each route. A new route fails the test until it is listed here.
RULES = {
    "the engine is told whose it is": """
        /v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/messages/count_tokens
        /tokenize /detokenize /v1/chat/completions/batch /cohere/v2/chat /cohere/v2/chat/render
        /generative_scoring /v1/systemone /v1/decisions /v1/embeddings /v2/embed /pooling /classify
        /score /v1/score /rerank /v1/rerank /v2/rerank /inference/v1/generate
        /v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render
        /v1/chat/completions/derender /v1/completions/derender /v1/audio/transcriptions
        /v1/audio/translations""",
    "only its owner finds it": "/v1/responses/{response_id} /v1/responses/{response_id}/cancel",
    "it holds nothing of any tenant": """
        /load /kv_event_sources /tokenizer_info /inference/v1/render_fingerprint /docs
        /static/{file} /engine/openapi.json""",
    "no tenant may call it": """
        /v1/load_lora_adapter /v1/unload_lora_adapter /start_profile /stop_profile
        /inference/v1/abort_requests /sleep /wake_up /is_sleeping /release_kv_cache_memory /pause
        /resume /is_paused /reset_prefix_cache /reset_mm_cache /reset_encoder_cache
        /abort_requests""",
}
RULE_OF = {path: rule for rule, paths in RULES.items() for path in paths.split()}


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    return tmp_path_factory.mktemp("traffic")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, traffic):
    models = {
        "m": model(max_queued_requests=6, capture=str(traffic)),
        "hidden-model": model(
            aliases=["hidden-alias"],
            drafters={"hidden-drafter": DRAFTERS["first"]},
            engine={"lora_modules": [f"hidden-adapter={TARGET}"]},
        ),
    }
    with serve(
        models=models,
        server={"max_buffered_bytes": 16 * MIB, "max_body_bytes": 4 * MIB, "access_log": "json"},
        tenants={"Guest": {"models": ["m"], "max_requests": 2, "capture": False}},
        env=key_file(tmp_path_factory.mktemp("keys"), "search", "ads", "guest"),
    ) as gateway:
        yield gateway


def call(gateway, route, tenant, name):
    """With headers that claim to be another's."""
    headers = {"X-Draftgate-Tenant": "search", "X-Draftgate-Apart": "but-caches"}
    headers["X-Request-Id"] = "same"  # Some errors repeat it.
    headers |= key_of(tenant) if tenant else {}
    path = route.path.format(response_id="resp_1", file="a.js")
    body = {"files": {"file": b"x"}} if "/audio/" in path else {"json": {"act": "echo"}}
    return gateway.http.request(route.method, path, params={"model": name}, headers=headers, **body)


@pytest.mark.parametrize("route", RELAYED, ids=lambda route: route.path)
def test_two_keys_are_kept_apart_on_every_route(gateway, route):
    rule = RULE_OF.get(route.path)
    assert rule, "say in RULES what keeps tenants apart on this route"
    if rule == "only its owner finds it":
        ask(gateway, "/v1/responses", key_of("search"), model="m", request_id="resp_1")
    answers = {tenant: call(gateway, route, tenant, "m") for tenant in ("search", "ads")}
    statuses = [answer.status_code for answer in answers.values()]
    if rule == "no tenant may call it":
        assert statuses == [403, 403]
    elif rule == "only its owner finds it":
        assert statuses == [200, 404]
    else:
        for tenant, answer in answers.items():
            told = answer.json()["headers"]
            assert (told["x-draftgate-tenant"], told["x-draftgate-apart"]) == (tenant, "all")
            assert "secret" not in json.dumps(told)
    for tenant in ("guest", None):
        missing = call(gateway, route, tenant, "no-such-model")
        assert missing.is_client_error and "hidden" not in missing.text
        for name in HIDDEN[:3]:
            hidden = call(gateway, route, tenant, name).text
            assert hidden.replace(name, "no-such-model") == missing.text


@pytest.mark.parametrize("headers", [{}, key_of("nobody"), key_of("guest")], ids=str)
def test_the_gateways_own_routes_name_no_model_that_the_caller_may_not_use(gateway, headers):
    assert ask(gateway, headers=key_of("ads"), model="hidden-adapter").is_success
    paths = gateway.http.get("/openapi.json", headers=key_of("ads")).json()["paths"]
    assert {"/ready", "/metrics", "/admin/models", "/v1/models"} <= paths.keys()
    for path in paths.keys() - RULE_OF.keys():

        def get(name, path=path):
            url = re.sub(r"\{.*\}", name, path)
            return gateway.http.get(url, params={"model": name}, headers=headers)

        assert "hidden-" not in (missing := get("no-such-model")).text, path
        assert get("hidden-model").status_code == missing.status_code, path


def test_metrics_show_numbers_to_a_stranger_and_tenants_to_the_admin_alone(gateway):
    def page(headers):
        return Metrics(gateway.http.get("/metrics", headers=headers).text)

    def models(headers):
        running = "vllm:num_requests_running"
        return sorted(s.labels["model_name"] for s in page(headers).samples if s.name == running)

    before = gateway.metrics().get("draftgate_tenant_requests_total", tenant="ads") or 0
    assert ask(gateway, headers=key_of("ads"), model="m").is_success
    assert gateway.metrics().get("draftgate_tenant_requests_total", tenant="ads") == before + 1
    assert models({}) == ["model-1", "model-2"]
    assert (models(key_of("guest")), models(key_of("ads"))) == (["m"], ["hidden-model", "m"])
    assert not any("tenant" in page(headers).text for headers in ({}, key_of("ads")))
    assert '"tenant": "ads"' in gateway.log and "secret" not in gateway.log


def test_a_tenant_with_one_model_need_not_name_it_and_has_its_own_limit(gateway, tmp_path):
    guest, done = key_of("guest"), tmp_path / "done"
    with in_flight(gateway, 2, headers=guest, until=str(done)) as futures:
        refused = ask(gateway, headers=guest)
        assert (*code(refused), refused.headers["retry-after"]) == (429, "too_many_requests", "1")
        assert ask(gateway, headers=key_of("ads"), model="m").is_success
        done.touch()
        assert all(future.result().is_success for future in futures)
    assert ask(gateway, headers=guest).is_success


def test_a_record_has_its_tenant_and_one_that_is_not_captured_leaves_none(gateway, traffic):
    def owner_of(prompt):
        lines = (each for file in traffic.glob("*.jsonl") for each in file.read_text().splitlines())
        return [json.loads(each)["tenant"] for each in lines if prompt in each]

    for tenant in ("guest", "ads"):
        assert ask(gateway, headers=key_of(tenant), model="m", prompt=f"of {tenant}").is_success
    wait_for(lambda: owner_of("of ads") == ["ads"])
    assert owner_of("of guest") == []


def test_a_queue_that_one_tenant_has_filled_still_takes_anothers_share(gateway, tmp_path):
    waits = {"model": "m", "until": str(tmp_path / "done")}
    with in_flight(gateway, 6, headers=key_of("search"), **waits) as flood:
        assert code(ask(gateway, headers=key_of("search"), model="m")) == (503, "queue_full")
        with in_flight(gateway, 3, headers=key_of("ads"), **waits) as share:
            assert code(ask(gateway, headers=key_of("ads"), model="m")) == (503, "queue_full")
            assert ask(gateway, headers=key_of("guest")).is_success
            (tmp_path / "done").touch()
            assert all(future.result().is_success for future in (*flood, *share))


def test_slow_uploads_that_fill_the_buffers_give_way_to_another_tenant(gateway):
    def held():
        return gateway.metrics().get("draftgate_buffered_bytes")

    body = {"model": "hidden-model", "prompt": "x" * 3 * MIB}
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(raw(gateway, post(body, 1, "search-secret"))) for _ in range(4)]
        wait_for(lambda: held() > 12 * MIB)
        assert code(ask(gateway, headers=key_of("search"), **body)) == (503, "buffers_full")
        assert ask(gateway, headers=key_of("ads"), **body).is_success
        for upload in slow:
            upload.sendall(b" ")
        assert sorted(upload.recv(12)[9:] for upload in slow) == [b"200"] * 3 + [b"503"]
    wait_for(lambda: held() == 0)


def test_a_quarantine_is_the_tenants_own(gateway, tmp_path):
    body = {"model": "m", "act": "crash", "tries": str(tmp_path / "tries"), "times": 2}
    assert code(ask(gateway, headers=key_of("search"), **body)) == (502, "engine_failed_twice")
    assert code(ask(gateway, headers=key_of("search"), **body)) == (400, "request_quarantined")
    assert ask(gateway, headers=key_of("ads"), **body).is_success


def test_nothing_is_kept_apart_until_there_is_a_second_tenant(tmp_path):
    def apart():
        told = ask(gateway, headers=key_of("search"), act="echo").json()["headers"]
        return told.get("x-draftgate-apart")

    with serve(env=key_file(tmp_path, "search")) as gateway:
        assert apart() is None
        key_file(tmp_path, "search", "ads")
        wait_for(lambda: ask(gateway, headers=key_of("ads")).is_success)
        assert apart() == "all"
        config = {"server": {"share_prefix_cache": True}, "models": {"m": model()}}
        assert gateway.reload(config).is_success
        assert apart() == "but-caches"
