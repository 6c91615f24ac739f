"""A published model, with and without the ngram drafter, side by side."""

import json
import subprocess

import pytest

from benchmarks.common import MODEL
from benchmarks.prompts import CHAT, CODE_EDIT
from tests.harness import serve, wait_for
from tests.harness.published import download

pytestmark = pytest.mark.vllm

ENGINE = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 2**29}


@pytest.fixture(scope="module")
def gateway():
    folder = download(MODEL)
    models = {
        name: {"model": folder, "drafter": name, "engine": ENGINE} for name in ("ngram", "none")
    }
    with serve({"models": models}) as gateway:
        yield gateway


def chat(gateway, model, prompt, **sampling):
    messages = [{"role": "user", "content": prompt}]
    sampling = {"temperature": 0, "max_tokens": 32, **sampling}
    answer = gateway.client().chat.completions.create(model=model, messages=messages, **sampling)
    return answer.choices[0].message.content


def test_the_printed_lines_show_the_drafter_helping(gateway):
    wait_for(lambda: gateway.log.count("\ncurl ") == 2)
    lines = [line for line in gateway.log.splitlines() if line.startswith("curl ")]
    answer, metrics = (subprocess.check_output(line, shell=True, text=True) for line in lines)
    assert "def summarize(orders)" in json.loads(answer)["choices"][0]["message"]["content"]
    assert json.loads(answer)["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] > 10
    for name in ("acceptance_rate", "mean_accepted_length", "output_tokens_per_second"):
        assert f'draftgate_{name}{{drafter="ngram"' in metrics


@pytest.mark.parametrize("prompt", [CODE_EDIT[1], CHAT[0]], ids=["code", "chat"])
def test_the_drafter_leaves_greedy_text_and_top_k_1_unchanged(gateway, prompt):
    alone = chat(gateway, "none", prompt)
    assert chat(gateway, "ngram", prompt) == alone
    assert chat(gateway, "ngram", prompt, temperature=0.7, extra_body={"top_k": 1}) == alone


def test_two_models_have_separate_series(gateway):
    before = gateway.metrics()
    gateway.complete("Once upon a time", 5, model="none")
    after = gateway.metrics()
    for name in ("draftgate_output_tokens_total", "vllm:generation_tokens_total"):
        risen = [
            after.get(name, model_name=m) - before.get(name, model_name=m)
            for m in ("none", "ngram")
        ]
        assert risen == [5, 0]
    assert after.get("draftgate_acceptance_rate", model_name="none") is None
    assert after.get("draftgate_tokens_per_step", model_name="none") == 1
    series = [(sample.name, *sorted(sample.labels.items())) for sample in after.samples]
    assert len(series) == len(set(series))
    types = [line for line in after.text.splitlines() if line.startswith("# TYPE")]
    assert len(types) == len(set(types))
