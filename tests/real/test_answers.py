"""Features in combination, on one engine: a head, adapters, seeds, stored responses and sleep."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from draftgate.config.vllm.versions import OLDEST
from tests.harness import serve, site, wait_for
from tests.harness.mode import AS_ON_A_GPU, ON_A_GPU
from tests.real.cycle import KEEP_ASYNC
from tests.tiny import FIVE, Pair, checkpoint, greedy_text
from tests.tiny.adapters import insisting_adapter, stuttering_adapter
from tests.tiny.weights import MARGIN

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.latest, pytest.mark.gpu]

SWITCHES = ("SERVER_DEV_MODE", "ALLOW_RUNTIME_LORA_UPDATING", "ENABLE_RESPONSES_API_STORE")
TOKENS = 20
# The next letter then has about two chances in three, so drafts are accepted in part.
# These two lead on to letters that the head knows.
RIVALS = {ord("8"): MARGIN - 1, ord("9"): MARGIN - 2}
SAMPLED = [
    {"prompt": "abc", "seed": 1},
    {"prompt": "hello", "seed": 2, "top_p": 0.8, "frequency_penalty": 0.1},
    {"prompt": "xyz", "seed": 3, "min_p": 0.25, "temperature": 0.9},
    {"prompt": "long " * 40, "seed": 4, "top_k": 2},  # More than one step computes.
]


def config(folder, name="tiny", **settings):
    model = FIVE["eagle3"].model(candidate_lengths=[0, 1, 3]) | settings
    model["env"] = model["env"] | {f"VLLM_{switch}": "1" for switch in SWITCHES}
    model["engine"] |= {
        "enable_lora": True,
        "lora_modules": [f"stutter={folder / 'stutter'}"],
        "max_num_seqs": 8,
        "max_num_batched_tokens": 128,
    }
    return {"models": {name: model}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, vllm):
    stuttering_adapter((folder := tmp_path_factory.mktemp("answers")) / "stutter")
    return folder


@pytest.fixture(scope="module")
def gateway(folder, vllm):
    with serve(config(folder), vllm=vllm) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def seen(vllm):
    """What one test leaves for a later one."""
    return {}


def at_length(gateway, length):
    assert gateway.change("tiny", num_speculative_tokens=length).status_code == 200


def together(gateway, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: gateway.text(**{"max_tokens": TOKENS} | body), bodies))


def sampled(gateway):
    return together(gateway, [{"temperature": 1, "logit_bias": RIVALS} | b for b in SAMPLED])


def accepted(gateway):
    return gateway.metrics().get("draftgate_accepted_tokens_total")


def load(gateway, name, path, **more):
    body = {"lora_name": name, "lora_path": str(path), **more}
    gateway.admin("/v1/load_lora_adapter", json=body).raise_for_status()


def test_a_seed_gives_one_text_at_every_length_and_still_gains(gateway, seen):
    at_length(gateway, 0)
    seen["sampled"] = texts = sampled(gateway)
    assert all("8" in text and sum(map(str.isalpha, text)) > 5 for text in texts), texts
    for length in (1, 3):
        at_length(gateway, length)
        before = accepted(gateway)
        assert sampled(gateway) == texts or AS_ON_A_GPU  # Only float32 has no near ties.
        assert accepted(gateway) > before + 8


def test_a_bias_min_p_and_min_tokens_apply_to_every_drafted_position(gateway):
    at_length(gateway, 3)
    assert gateway.text("a", 8, logit_bias={ord("d"): -100, ord("7"): MARGIN / 2})[:3] == "bc7"
    likeliest = gateway.text("a", 40, logit_bias=RIVALS)
    assert gateway.text("a", 40, logit_bias=RIVALS, temperature=1, min_p=0.9999) == likeliest
    # `e` would be the token after the first three drafts.
    ends = {"prompt": "z", "stop_token_ids": [ord("e")], "logit_bias": {ord("7"): MARGIN / 2}}
    early, in_time = together(gateway, [ends | {"min_tokens": 5}, ends | {"min_tokens": 4}])
    assert (early[:5], in_time[:4], len(in_time) < 6) == ("abcd7", "abcd", True)


def test_a_beam_search_takes_a_list_of_tokens(gateway):
    beams = {"use_beam_search": True, "allowed_token_ids": [ord("b"), ord("c")]}
    assert gateway.text("a", 2, **beams).startswith("bc")


def test_base_and_adapter_share_a_batch_and_the_head_drafts_for_both(gateway):
    at_length(gateway, 3)
    models = ("stutter", "tiny", "stutter", "tiny")
    texts = together(gateway, [{"prompt": "hello", "model": m, "max_tokens": 40} for m in models])
    assert texts == ["b" * 40, greedy_text("hello", 40)] * 2
    drafted = gateway.complete("abc", 8, model="stutter")["metrics"]["speculative_decoding"]
    assert drafted["num_draft_tokens"] > 0


def check_output_layers(gateway, folder):
    load(gateway, "insist", insisting_adapter(folder / "insist", "q"))
    # `b` follows `a`, where the adapter scores `q` a margin higher. Two of them take several steps.
    asked = [("insist", 70), ("tiny", 3), ("tiny", 70), ("insist", 3)]

    def scores(model, pairs):
        answer = gateway.complete("ab" * pairs, 1, model=model, prompt_logprobs=0)
        places = answer["choices"][0]["prompt_logprobs"][1::2]
        return [place[str(ord("b"))]["logprob"] for place in places]

    with ThreadPoolExecutor(8) as pool:
        texts = [pool.submit(gateway.text, "hello", 30, model=m) for m in ("tiny", "insist")]
        wait_for(lambda: gateway.metrics().get("draftgate_requests_in_flight") or texts[0].done())
        scored = [pool.submit(scores, *each) for each in asked]
    assert [text.result() for text in texts] == [greedy_text("hello", 30), "q" * 30]
    for (model, pairs), got in zip(asked, scored, strict=True):
        right = -MARGIN if model == "insist" else 0
        assert got.result() == pytest.approx([right] * pairs, abs=0.5)
    assert accepted(gateway) and not any(gateway.model()["restarts"].values())


def test_an_adapters_output_layer_scores_its_own_prompts_and_drafts_alone(gateway, folder, vllm):
    if vllm != OLDEST:
        pytest.skip("later versions leave that layer alone by default")
    at_length(gateway, 3)
    check_output_layers(gateway, folder)


@pytest.mark.latest_only
def test_an_adapter_that_would_be_served_in_part_is_refused_with_the_remedy(gateway, folder):
    body = {"lora_name": "insist", "lora_path": str(insisting_adapter(folder / "insist", "q"))}
    refusal = gateway.admin("/v1/load_lora_adapter", json=body)
    assert refusal.is_error and "changes lm_head" in refusal.text
    assert "enable_lora_embedding_modules: true" in refusal.text
    assert "insist" not in gateway.http.get("/v1/models").text
    assert gateway.text("abc", 2, model="stutter") == "bb"


def test_an_evicted_adapter_whose_files_have_gone_fails_alone(gateway, folder):
    load(gateway, "gone", stuttering_adapter(folder / "gone"))
    assert gateway.text("abc", 2, model="stutter") == "bb"  # There is room for one.
    (folder / "gone").rename(folder / "away")
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(gateway.text, "abc", TOKENS)
        for stream in (False, True):
            body = {"model": "gone", "prompt": "abc " * 40, "stream": stream}
            answer = gateway.http.post("/v1/completions", json=body)
            assert "changed or gone" in answer.text and "choices" not in answer.text
        for background in (False, True):
            body = {"model": "gone", "input": "abc", "stream": True, "background": background}
            last = gateway.http.post("/v1/responses", json=body).text.split("\n\n")[-2]
            assert last.startswith("event: error") and "changed or gone" in last
        assert beside.result() == greedy_text("abc", TOKENS)
    (folder / "away").rename(folder / "gone")
    assert gateway.text("abc " * 40, 3, model="gone") == "bbb"
    assert not any(gateway.model()["restarts"].values())


def test_an_adapter_that_is_loaded_again_answers_with_its_new_weights_alone(gateway, folder):
    prompt = "abc " * 70
    load(gateway, "twice", stuttering_adapter(folder / "twice"))
    assert gateway.text(prompt, 2, model="twice") == "bb"
    hits = gateway.metrics().get("vllm:prefix_cache_hits_total")
    load(gateway, "twice", stuttering_adapter(folder / "twice", after="c"), load_inplace=True)
    shutil.rmtree(folder / "twice")
    assert gateway.text(prompt, 2, model="twice") == "dd"
    assert gateway.metrics().get("vllm:prefix_cache_hits_total") == hits


def test_an_alias_and_a_new_name_need_no_new_engine(gateway, folder):
    core = gateway.engine_core().pid
    assert gateway.reload(config(folder, "renamed", aliases=["also"])).status_code == 200
    assert [gateway.complete("a", 1, model=m)["model"] for m in ("also", "renamed")] == [
        "renamed"
    ] * 2
    assert gateway.metrics().get("vllm:generation_tokens_total", model_name="renamed") > 0
    assert gateway.reload(config(folder)).status_code == 200
    load(gateway, "also", folder / "stutter")
    assert (gateway.text("abc", 2, model="also"), gateway.engine_core().pid) == ("bb", core)


def test_a_swap_keeps_stored_responses_sleep_and_each_seeds_text(gateway, seen):
    def respond(**body):
        body = {"input": "Hi", "max_output_tokens": 16, "temperature": 0, **body}
        return gateway.http.post("/v1/responses", json=body).raise_for_status()

    def stored(response_id, **params):
        return gateway.http.get(f"/v1/responses/{response_id}", params=params).raise_for_status()

    first = respond().json()
    going_on = respond(previous_response_id=first["id"]).json()["usage"]["input_tokens"]
    events = respond(background=True, stream=True, request_id="resp_streamed").text
    assert gateway.http.get(f"/v1/responses/{first['id']}?stream=true").status_code == 400
    endless = {"background": True, "stream": True, "max_output_tokens": 400, "request_id": "r"}
    with gateway.http.stream("POST", "/v1/responses", json={"input": "Hi", **endless}) as running:
        assert gateway.http.post("/v1/responses/r/cancel").json()["status"] == "cancelled"
        assert b"was cancelled" in running.read()[-400:]
    by_adapter = respond(model="stutter").json()["id"]
    assert respond(previous_response_id=by_adapter).json()["model"] == "stutter"
    assert respond(background=True, request_id="resp_later").json()["status"] == "queued"
    assert gateway.change("tiny", drafter="none").is_success
    assert stored(first["id"]).json() == first
    assert stored("resp_later").json()["output"][0]["content"] == first["output"][0]["content"]
    assert stored("resp_streamed", stream=True).text == events
    assert respond(previous_response_id=first["id"]).json()["usage"]["input_tokens"] == going_on
    assert sampled(gateway) == seen["sampled"] or AS_ON_A_GPU

    assert gateway.text("abc", 2, model="twice") == "dd"  # From the copy.

    assert gateway.admin("/sleep", level=0).is_success
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(respond, stream=True)
        wait_for(lambda: gateway.metrics().get("draftgate_requests_in_flight"))
        gateway.engine_core().kill()
        wait_for(
            lambda: (view := gateway.model())["restarts"]["crash"] and view["state"] == "ready", 600
        )
        assert gateway.model()["sleeping"]
        assert gateway.admin("/wake_up").is_success
        assert "event: error" not in waiting.result().text
    assert stored(first["id"]).json() == first


def test_rejected_drafts_do_not_count_towards_min_tokens_under_async_scheduling(tmp_path, vllm):
    model, stop = FIVE["eagle3"].model(candidate_lengths=[0, 1, 3]), ord("0")
    env = {} if ON_A_GPU else site(tmp_path, KEEP_ASYNC)
    with serve({"models": {"tiny": model}}, env=env, vllm=vllm) as gateway:
        for length in (3, 1, 0):
            at_length(gateway, length)
            for least in (3, 9, 14):
                ends = {"min_tokens": least, "stop_token_ids": [stop], "logit_bias": {stop: 100}}
                assert gateway.complete("hello", **ends)["usage"]["completion_tokens"] == least + 1


def test_the_oldest_vllms_gpu_runner_gives_each_request_its_own_output_layer(tmp_path, vllm):
    if vllm != OLDEST:
        pytest.skip("later versions leave that layer alone by default")
    model = FIVE["dspark"].model(num_speculative_tokens=3)
    model["env"] = model["env"] | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    model["engine"] |= {"enable_lora": True, "max_num_seqs": 8, "max_num_batched_tokens": 128}
    with serve({"models": {"tiny": model}}, vllm=vllm) as gateway:
        check_output_layers(gateway, tmp_path)


@pytest.mark.latest_only
def test_a_draft_model_with_a_short_context_leaves_the_engines_whole(tmp_path, vllm):
    shutil.copytree(checkpoint("draft_model"), short := tmp_path / "short")
    settings = json.loads((short / "config.json").read_text()) | {"max_position_embeddings": 64}
    (short / "config.json").write_text(json.dumps(settings))
    model = Pair("draft_model", "target").model(model=str(short), num_speculative_tokens=2)
    with serve({"models": {"tiny": model}}, vllm=vllm) as gateway:
        assert gateway.text("long " * 20, 6) == greedy_text("long " * 20, 6)
        assert accepted(gateway) > 0
