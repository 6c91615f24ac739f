"""Two tenants on real vLLM: neither sees the other's prompts or answers, nor waits behind them."""

import json
from importlib.util import find_spec

import pytest

from draftgate.config.vllm.versions import OLDEST
from tests.harness import key_file, key_of, serve, wait_for
from tests.tiny import ALPHABET, Pair, greedy_text

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.latest]

BATCH = 2
# Each needs a prompt, and gives a usage with the tokens that were cached.
ROUTES = {
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/chat/completions": lambda text: {"messages": [turn(text)], "max_tokens": 1},
    "/v1/chat/completions/batch": lambda text: {"messages": [[turn(text)]], "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/messages": lambda text: {"messages": [turn(text)], "max_tokens": 1},
    "/inference/v1/generate": lambda text: {
        "token_ids": list(text.encode()),
        "sampling_params": {"max_tokens": 1},
    },
    "/generative_scoring": lambda text: {"query": text, "items": ["b"], "label_token_ids": [99]},
}


def turn(text):
    return {"role": "user", "content": text}


def has_suffix(vllm):
    """The oldest needs a package for it, which takes minutes to build."""
    return vllm != OLDEST or find_spec("arctic_inference")


def config(vllm, **server):
    model = Pair("suffix" if has_suffix(vllm) else "ngram", "target").model(
        num_speculative_tokens=3
    )
    model["env"]["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
    model["engine"] |= {"max_num_seqs": BATCH, "enable_scale_out": True}
    return {"server": server, "models": {"m": model}}


@pytest.fixture(scope="module")
def keys(tmp_path_factory, vllm):
    return tmp_path_factory.mktemp("keys")


@pytest.fixture(scope="module")
def gateway(keys, vllm):
    with serve(config(vllm), env=key_file(keys, "search"), vllm=vllm) as gateway:
        yield gateway


def post(gateway, tenant, route, **body):
    return gateway.http.post(route, json={"model": "m", **body}, headers=key_of(tenant))


def growth(gateway, series, tenant, route, **body):
    before = gateway.metrics().get(series) or 0
    response = post(gateway, tenant, route, **body)
    assert response.is_success, response.text
    return gateway.metrics().get(series) - before


def is_hit(gateway, tenant, text, route="/v1/completions", **more):
    body = ROUTES[route](text.ljust(150, "x")) | more
    return growth(gateway, "vllm:prefix_cache_hits_total", tenant, route, **body) > 0


def accepted(gateway, tenant):
    body = {"prompt": ALPHABET[0], "max_tokens": 10, "temperature": 0}
    return growth(gateway, "draftgate_accepted_tokens_total", tenant, "/v1/completions", **body)


def test_what_one_tenant_left_while_alone_is_not_there_for_a_second(gateway, keys, vllm):
    assert [is_hit(gateway, "search", "alone") for _ in range(2)] == [False, True]
    remembered = [accepted(gateway, "search") for _ in range(2)][1]
    assert remembered >= 4 or not has_suffix(vllm)
    key_file(keys, "search", "ads")
    wait_for(lambda: gateway.http.get("/v1/models", headers=key_of("ads")).is_success)
    assert accepted(gateway, "ads") == 0
    assert not is_hit(gateway, "ads", "alone")
    assert [accepted(gateway, tenant) for tenant in ("search", "ads")] == [0, 0]


@pytest.fixture
def shared(gateway, keys):
    key_file(keys, "search", "ads")
    wait_for(lambda: gateway.http.get("/v1/models", headers=key_of("ads")).is_success)
    return gateway


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_is_a_cache_hit_for_its_own_tenant_alone(shared, route):
    text = f"{list(ROUTES).index(route)} by route"
    hits = [is_hit(shared, tenant, text, route) for tenant in ("search", "search", "ads")]
    assert hits == [False, True, False]


def test_a_clients_salt_divides_its_own_cache_and_names_no_others(shared):
    tries = [("search", "a"), ("search", "a"), ("search", "b"), ("ads", "a"), ("ads", "search")]
    hits = [is_hit(shared, tenant, "salted", cache_salt=salt) for tenant, salt in tries]
    assert hits == [False, True, False, False, False]


def test_tenants_share_the_cache_where_the_operator_says_so(shared, vllm):
    assert shared.reload(config(vllm, share_prefix_cache=True)).is_success
    assert [is_hit(shared, tenant, "shared") for tenant in ("search", "ads")] == [False, True]
    assert shared.reload(config(vllm)).is_success
    assert not is_hit(shared, "ads", "shared")


def test_a_stored_response_does_not_exist_for_another_tenant(shared):
    def create(tenant, text, **more):
        body = {"input": text, "instructions": text, "max_output_tokens": 2, "temperature": 0}
        return post(shared, tenant, "/v1/responses", **body, **more)

    def answers(tenant, name):
        read = shared.http.get(f"/v1/responses/{name}", headers=key_of(tenant))
        cancelled = shared.http.post(f"/v1/responses/{name}/cancel", headers=key_of(tenant))
        continued = create(tenant, "On", previous_response_id=name)
        return [(r.status_code, r.text.replace(name, "ID")) for r in (read, cancelled, continued)]

    assert create("search", "first", request_id="resp_same").json()["id"] == "resp_same"
    assert answers("ads", "resp_same") == answers("ads", "resp_never")
    assert [status for status, _ in answers("ads", "resp_same")] == [404] * 3
    assert create("ads", "second", request_id="resp_same").is_success
    for tenant, text in (("search", "first"), ("ads", "second")):
        found = shared.http.get("/v1/responses/resp_same", headers=key_of(tenant))
        assert found.json()["instructions"] == text


def test_a_cancel_ends_the_tenants_own_background_response_alone(shared):
    def status(tenant):
        return shared.http.get("/v1/responses/resp_bg", headers=key_of(tenant)).json()["status"]

    body = {"input": "Hi", "request_id": "resp_bg", "background": True, "temperature": 0}
    for tenant, tokens in (("search", 40), ("ads", 900)):
        assert post(shared, tenant, "/v1/responses", **body, max_output_tokens=tokens).is_success
    assert shared.http.post("/v1/responses/resp_bg/cancel", headers=key_of("ads")).is_success
    wait_for(lambda: status("search") not in ("queued", "in_progress"), 120)
    assert (status("search"), status("ads")) == ("incomplete", "cancelled")


@pytest.mark.parametrize("limit", ["max_requests", "max_queued_requests"])
def test_background_responses_count_towards_the_limits_and_can_be_cancelled_there(
    shared, vllm, limit
):
    def begin(tenant):
        body = {"input": "Hi", "background": True, "temperature": 0, "max_output_tokens": 990}
        return post(shared, tenant, "/v1/responses", **body)

    def cancel(tenant, response):
        route = f"/v1/responses/{response.json()['id']}/cancel"
        assert shared.http.post(route, headers=key_of(tenant)).is_success

    limited = config(vllm)
    if limit == "max_requests":
        limited["tenants"] = {"ads": {limit: 2}}
    else:
        limited["models"]["m"][limit] = 2
    assert shared.reload(limited).is_success
    first, second, refused = (begin("ads") for _ in range(3))
    assert (second.status_code, limit in refused.text) == (200, True)
    cancel("search", begin("search"))
    cancel("ads", first)
    cancel("ads", wait_for(lambda: (again := begin("ads")).is_success and again))
    cancel("ads", second)
    assert shared.reload(config(vllm)).is_success


def test_a_beam_search_counts_each_prompt_once(shared):
    body = {"prompt": ["abc", "abcd"], "max_tokens": 3, "n": 2, "use_beam_search": True}
    assert (
        growth(shared, "draftgate_tenant_prompt_tokens_total", "ads", "/v1/completions", **body)
        == 7
    )


def test_tokens_are_counted_by_tenant_and_the_answer_is_as_ever(shared):
    def used():
        names = (f"draftgate_tenant_{kind}_tokens_total" for kind in ("prompt", "output"))
        return [shared.metrics().get(name, tenant="ads") or 0 for name in names]

    body, before = {"prompt": "abc", "max_tokens": 5, "temperature": 0}, used()
    whole = post(shared, "ads", "/v1/completions", **body)
    stream = post(shared, "ads", "/v1/completions", **body, stream=True)
    assert post(shared, "search", "/v1/completions", **body).is_success
    chunks = [json.loads(line[6:]) for line in stream.text.splitlines() if "{" in line]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == greedy_text("abc", 5)
    assert stream.text.endswith("data: [DONE]\n\n")
    assert "tenant" not in whole.text + stream.text and "x-draftgate-usage" not in whole.headers
    assert [now - then for now, then in zip(used(), before, strict=True)] == [6, 10]
    wait_for(lambda: shared.log.count("tenant=ads tokens=3+5") == 2)


def test_another_tenant_passes_a_backlog_of_sequences(shared):
    def waiting():
        return shared.metrics().get("vllm:num_requests_waiting")

    flood = {"prompt": ["abc"] * 30, "n": 60, "max_tokens": 24, "stream": True, "ignore_eos": True}
    with shared.http.stream("POST", "/v1/completions", json=flood, headers=key_of("search")):
        wait_for(lambda: waiting() > 1000, 60)
        light = post(shared, "ads", "/v1/completions", prompt="abc", max_tokens=4, temperature=0)
        assert light.json()["choices"][0]["text"] == greedy_text("abc", 4)
        assert waiting() > 500
