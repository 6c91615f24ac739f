"""A chat, an embedding and a speech model on one port, on real vLLM."""

import io
import json
import subprocess
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from draftgate.config.vllm.versions import OLDEST
from draftgate.messages.launch import ABILITIES_ROUTE
from tests.harness import ROOT, serve, wait_for
from tests.harness.published import download
from tests.harness.routes import is_classed
from tests.tiny import Pair, greedy_text
from tests.tiny.adapters import stuttering_adapter
from tests.tiny.pairs import ONE_THREAD

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SWITCHES = ("SERVER_DEV_MODE", "ALLOW_RUNTIME_LORA_UPDATING", "ENABLE_RESPONSES_API_STORE")
FLAGS = ("lora", "offline_docs", "tokenizer_info_endpoint", "server_load_tracking", "scale_out")
SMALL = {"env": ONE_THREAD, "engine": {"kv_cache_memory_bytes": 2**27}, "stall_timeout": 4}


@pytest.fixture(scope="module")
def gateway(vllm):
    chat = Pair("ngram", "target").model() | {"stall_timeout": 4}
    chat["env"] = chat["env"] | {f"VLLM_{name}": "1" for name in SWITCHES}
    chat["engine"] = chat["engine"] | {f"enable_{flag}": True for flag in FLAGS}
    chat["engine"] |= {"dtype": "bfloat16", "max_loras": 2, "logging_config": {"formatter": "json"}}
    models = {
        "chat": chat,
        "embedder": {"model": download("sentence-transformers/all-MiniLM-L6-v2"), **SMALL},
    }
    if vllm == OLDEST:
        models["listener"] = {
            "model": download("openai/whisper-tiny"),
            **SMALL,
            "stall_timeout": 60,
        }
    with serve({"models": models}, "--engine-log", "auto", vllm=vllm) as gateway:
        assert {gateway.model(name)["state"] for name in models} == {"ready"}, gateway.log[-3000:]
        yield gateway


def post(gateway, route, **body):
    response = gateway.http.post(route, json=body)
    assert response.is_success, response.text
    return response.json()


@pytest.mark.latest
def test_every_route_that_an_engine_reports_has_a_class(gateway):
    for engine in gateway.engines():
        reported = set(gateway.ask_engine(engine, ABILITIES_ROUTE)["routes"])
        assert "POST /tokenize" in reported
        assert [name for name in reported if not is_classed(name)] == []


@pytest.mark.latest
def test_an_embedding_model_sits_beside_a_chat_model(gateway):
    texts = ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."]
    found = gateway.client().embeddings.create(model="embedder", input=texts)
    cat, kitten, rates = (np.array(each.embedding) for each in found.data)
    assert cat @ kitten > 0.5 > cat @ rates
    ranked = post(gateway, "/v1/rerank", model="embedder", query=texts[0], documents=texts[:0:-1])
    assert [each["index"] for each in ranked["results"]] == [1, 0]
    assert gateway.text("abc", 5, model="chat") == greedy_text("abc", 5)
    refused = gateway.http.post("/v1/completions", json={"model": "embedder", "prompt": "a"})
    assert refused.status_code == 404 and "/v1/embeddings" in refused.text


def test_helm_test_takes_every_kind_of_model(gateway):
    script = ROOT / "helm/draftgate/files/completion.py"
    names = ["chat", "embedder", "listener"]
    said = subprocess.check_output([sys.executable, script, gateway.url, *names], text=True)
    answers = [repr(greedy_text("Hello", 16)), "answers", "answers"]
    assert said.splitlines() == [f"{n}: {a}" for n, a in zip(names, answers, strict=False)]


def test_an_engine_that_only_embeds_makes_progress(gateway):
    [engine] = (
        e for e in gateway.engines() if "embed" in gateway.ask_engine(e, ABILITIES_ROUTE)["tasks"]
    )
    before = gateway.ask_engine(engine, "/draftgate/stats")["progress"]
    post(gateway, "/v1/embeddings", model="embedder", input="a")
    wait_for(lambda: gateway.ask_engine(engine, "/draftgate/stats")["progress"] > before)


def test_speech_is_transcribed_from_a_form(gateway):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(2 * 32_000))
    answer = gateway.client().audio.transcriptions.create(
        model="listener",
        file=("two-seconds.wav", file.getvalue()),
        language="en",
        extra_body={"max_completion_tokens": 4},
    )
    assert answer.usage.seconds == 2


@pytest.mark.latest
def test_the_flags_that_add_routes_work(gateway, vllm):
    def get(route):
        return gateway.http.get(route, params={"model": "chat"}).raise_for_status()

    assert "tokenizer_class" in get("/tokenizer_info").json()
    assert get("/load").json() == {"server_load": 0}
    assert "/engine/openapi.json" in get("/docs").text
    assert "/v1/completions" in get("/engine/openapi.json").json()["paths"]
    fingerprint = gateway.http.get("/inference/v1/render_fingerprint", params={"model": "chat"})
    assert ("route_not_offered" in fingerprint.text) == (vllm == OLDEST)
    sampling = {"max_tokens": 3, "temperature": 0}
    tokens = post(gateway, "/tokenize", model="chat", prompt="abc")["tokens"]
    answer = post(
        gateway, "/inference/v1/generate?model=chat", token_ids=tokens, sampling_params=sampling
    )
    assert bytes(answer["choices"][0]["token_ids"]).decode() == greedy_text("abc", 3)
    for route in ("/collective_rpc", "/server_info", "/invocations"):
        assert gateway.http.post(route, params={"model": "chat"}).status_code == 404


@pytest.mark.latest
def test_a_stored_response_is_found_and_continued(gateway):
    responses = gateway.client().responses
    first = responses.create(model="chat", input="Hi", max_output_tokens=16)
    assert responses.retrieve(first.id).output_text == first.output_text
    second = post(
        gateway, "/v1/responses", input="On", previous_response_id=first.id, max_output_tokens=16
    )
    assert second["usage"]["input_tokens"] > first.usage.total_tokens


@pytest.mark.latest
def test_a_sleeping_engine_holds_a_request_past_the_stall_timeout(gateway):
    # Level 0 needs no GPU.
    assert gateway.admin("/sleep", model="chat", level=0).is_success
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(gateway.text, "abc", 5, model="chat")
        time.sleep(6)
        assert gateway.model("chat")["sleeping"] and not waiting.done()
        assert gateway.admin("/wake_up", model="chat").is_success
        assert waiting.result() == greedy_text("abc", 5)
    assert not any(gateway.model("chat")["restarts"].values())


@pytest.mark.latest
def test_engines_lines_reach_standard_error_and_json_stays_json(gateway):
    lines = gateway.log.splitlines()
    assert any(line.startswith("[embedder] ") and "INFO" in line for line in lines)
    records = [json.loads(line) for line in lines if line.startswith("{")]
    assert len(records) > 10 and {record["model_name"] for record in records} == {"chat"}


def test_an_adapter_that_was_loaded_is_back_after_a_swap(gateway, tmp_path):
    body = {"lora_name": "stutter", "lora_path": str(stuttering_adapter(tmp_path))}
    assert gateway.admin("/v1/load_lora_adapter", json=body, model="chat").is_success
    assert gateway.text("abc", 4, model="stutter") == "bbbb"
    scoring = {"model": "chat", "query": "a", "items": ["b"], "label_token_ids": [99, 100]}
    assert post(gateway, "/generative_scoring", **scoring)["data"][0]["score"] > 0.99
    assert gateway.change("chat", drafter="none").is_success
    assert gateway.text("abc", 4, model="stutter") == "bbbb"
    assert gateway.http.get("/v1/models/stutter").json()["parent"] == "chat"
    assert post(gateway, "/generative_scoring", **scoring)["data"][0]["score"] > 0.99
