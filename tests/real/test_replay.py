"""Captured traffic on real vLLM: every route, adapters and tools, and suffix's memory."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from draftgate.config.files import Document
from draftgate.config.validate import validate
from draftgate.measuring.client import connect
from draftgate.measuring.requests import Defaults, screen
from draftgate.prompts.sample import audience_of, load_sample
from draftgate.tuning.results import read_results
from tests.harness import ADMIN_KEY, environment, serve, wait_for
from tests.tiny import ALPHABET, Pair, greedy_text
from tests.tiny.adapters import stuttering_adapter

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

# It shows every part of a request, so the prompt's length changes if one is lost.
TEMPLATE = (
    "{{ (tools or []) | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    # A model that always thinks, and takes an unknown effort for the highest.
    "{{ 'briefly' if reasoning_effort == 'low' else 'long' }}"
    "{{ mood }}{% if add_generation_prompt %}<assistant>{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Looks it up."}
CALL = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Rain"}]}
REMINDED = [
    {"role": role, "content": f"Said by the {role}."}
    for role in ("user", "system", "assistant", "user")
]
REQUESTS = {
    # By the number of tokens that each asks for.
    5: ("completions", {"prompt": "abc", "max_tokens": 5}),
    6: ("completions", {"prompt": "abc", "max_tokens": 6, "model": "stutter"}),
    7: (
        "chat/completions",
        {
            "messages": [{"role": "user", "content": "Weather?"}],
            "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
            "chat_template_kwargs": {"mood": "cheerful"},
            "max_completion_tokens": 7,
        },
    ),
    8: (
        "responses",
        {
            "instructions": "Be brief.",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
                {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "Rain"},
            ],
            "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
            "max_output_tokens": 8,
        },
    ),
    9: (
        "messages",
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": [
                {"role": "user", "content": "Weather?"},
                {"role": "assistant", "content": [CALL]},
                {"role": "user", "content": [RESULT]},
            ],
            "tools": [TOOL | {"input_schema": SCHEMA}],
            "stop_sequences": ["never"],
            "max_tokens": 9,
        },
    ),
    10: ("responses", {"input": "Hello", "max_output_tokens": 10, "model": "stutter"}),
    11: ("messages", {"system": "Be brief.", "messages": REMINDED, "max_tokens": 11}),
    12: (
        "messages",
        {"messages": REMINDED[:1], "thinking": {"type": "disabled"}, "max_tokens": 12},
    ),
    13: ("responses", {"instructions": "Be brief.", "input": REMINDED, "max_output_tokens": 13}),
}


def tune(folder, config, *flags):
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    words = "-m draftgate tune --config config.yaml --out out --lengths 3 --repeats 2"
    command = [sys.executable, *words.split(), *map(str, flags)]
    done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return read_results(folder / "out/results.json")


@pytest.fixture(scope="module")
def config(tmp_path_factory, vllm):
    model = Pair("ngram", "target").model()
    model["capture"] = str(tmp_path_factory.mktemp("traffic"))
    model["engine"] |= {
        "dtype": "bfloat16",
        "chat_template": TEMPLATE,
        "enable_lora": True,
        "enable_auto_tool_choice": True,
        "tool_call_parser": "hermes",
        "max_loras": 2,  # In a mixed batch, vLLM's CPU build gives base requests the last slot.
        "lora_modules": [f"stutter={stuttering_adapter(tmp_path_factory.mktemp('adapter'))}"],
    }
    return {"models": {"m": model}}


@pytest.fixture(scope="module")
def replayed(config, vllm):
    """By request, its prompt's length as the client was told it, and its replay."""
    model = validate(config, Document()).models["m"]

    async def replay(url):
        async with connect(url, ADMIN_KEY, "m") as client:
            prompts = sample.prompts
            requests = (await screen(client, prompts, Defaults())).requests(prompts, Defaults())
            return [(r, await client.generate(r.body, logprobs=False)) for r in requests]

    with serve(config, vllm=vllm) as gateway:
        lengths = {}
        for tokens, (route, body) in REQUESTS.items():
            answer = gateway.http.post(f"/v1/{route}", json={"model": "m", **body})
            assert answer.is_success, answer.text
            usage = answer.json()["usage"]
            cached = (usage.get("cache_read_input_tokens") or 0) + (
                usage.get("cache_creation_input_tokens") or 0
            )
            lengths[tokens] = usage.get("prompt_tokens") or usage["input_tokens"] + cached
        wait_for(lambda: gateway.model()["capture"]["captured"] == len(REQUESTS))
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment(vllm).items():
                patch.setenv(name, value)
            sample = load_sample(Path(model.capture.dir), audience_of("m", model))
        kept = {file: file.read_bytes() for file in Path(model.capture.dir).iterdir()}
        replays = asyncio.run(replay(gateway.url))
    for file, data in kept.items():
        file.write_bytes(data)  # Without the replays.
    return {r.body["max_tokens"]: (lengths[r.body["max_tokens"]], r, out) for r, out in replays}


@pytest.mark.latest
@pytest.mark.parametrize("tokens", REQUESTS)
def test_a_request_of_each_route_replays_with_the_same_prompt_on_the_same_model(replayed, tokens):
    length, request, output = replayed[tokens]
    assert 1024 - request.room == length
    assert len(output.tokens) == tokens
    if REQUESTS[tokens][1].get("model") == "stutter":
        assert output.text == "b" * tokens
    else:
        assert output.text[1:] == greedy_text(output.text[0], tokens - 1)


def test_a_prompt_file_of_those_requests_gives_what_their_replay_does(replayed, tmp_path):
    stored = {"input": "And?", "previous_response_id": "resp_1"}
    rows = [{"url": "/v1/responses", "body": REQUESTS[8][1]}, REQUESTS[9][1], stored]
    (file := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sample = load_sample(file)
    assert sample.total == 2 and "1 that continue a stored response" in sample.notes[0]
    for prompt in sample.prompts:
        wanted = replayed[prompt.settings["max_tokens"]][1].body
        messages = [{k: v for k, v in m.items() if v is not None} for m in wanted["messages"]]
        assert (prompt.content, prompt.settings["tools"]) == (messages, wanted["tools"])
        assert prompt.settings.get("stop") == wanted.get("stop")


def test_tune_runs_the_folder_with_its_adapter_and_tools_and_captures_nothing(
    config, replayed, tmp_path
):
    folder = Path(config["models"]["m"]["capture"])
    # All in the first wave: whether a second is sent depends on the machine's speed.
    load = "--concurrency", len(REQUESTS), "--seconds", 0.5
    results = tune(tmp_path, config, "--prompts", folder, *load)
    assert (results.notes, results.arm("ngram").error) == ([], None)
    assert results.arm("ngram").verification.passed
    recorded = json.loads((tmp_path / "out/reference.json").read_text())["recordings"][1]["waves"]
    texts = {case["expected"]["text"] for wave in recorded for case in wave}
    assert len(texts) >= 6 and {"b" * 6, "b" * 10} < texts
    # Only the adapter repeats itself, so only its answers give ngram something to accept.
    assert results.summary[0].position_acceptance_rates[0] > 0
    assert load_sample(
        folder, audience_of("m", validate(config, Document()).models["m"])
    ).total == len(REQUESTS)


@pytest.mark.latest_only
def test_suffix_drafts_from_the_marked_requests_and_never_from_a_measured_one(vllm):
    def accepted(prompt, **mark):
        before = gateway.metrics().get("draftgate_accepted_tokens_total")
        assert gateway.text(prompt, 10, **mark) == greedy_text(prompt, 10)
        return gateway.metrics().get("draftgate_accepted_tokens_total") - before

    model = Pair("suffix", "target").model(num_speculative_tokens=3)
    model["env"]["DRAFTGATE_SUFFIX_SELECTIVE"] = "1"
    with serve({"models": {"m": model}}, vllm=vllm) as gateway:
        assert [accepted(ALPHABET[0]) for _ in range(2)] == [0, 0]
        assert accepted(ALPHABET[0], request_id="remember-0") == 0
        assert accepted(ALPHABET[0]) >= 4
