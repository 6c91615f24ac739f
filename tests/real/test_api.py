"""The API, the counters and sampling, on tiny checkpoints whose output is known."""

import codecs
import gzip
import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import anthropic
import openai
import pytest

from draftgate.config.vllm.versions import OLDEST
from draftgate.gateway.body.encodings import zstd
from tests.harness import serve, wait_for
from tests.real import logprobs
from tests.tiny import CHAT_PROMPT_END, ENGINE, SOFT_TABLE, checkpoint, expected_counts, greedy_text

pytestmark = pytest.mark.vllm
latest = pytest.mark.latest
SOFT = ["soft-alone", pytest.param("soft", marks=latest)]

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "hello"}], "temperature": 0}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "word": {"type": "string", "maxLength": 4}},
    "required": ["ok", "word"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Where torch puts what it compiles."""
    return tmp_path_factory.mktemp("inductor")


@pytest.fixture(scope="module")
def gateway(compiled, vllm):
    soft = {"model": str(checkpoint("soft_target")), "engine": {**ENGINE, "max_num_seqs": 64}}
    models = {
        "tiny": {
            "model": str(checkpoint("target")),
            "aliases": ["org/alias"],
            "drafter": {"model": str(checkpoint("draft_model")), "num_speculative_tokens": 3},
            "engine": {**ENGINE, "enable_auto_tool_choice": True, "tool_call_parser": "hermes"},
        },
        "soft": {**soft, "drafter": {"method": "ngram", "num_speculative_tokens": 3}},
    }
    if vllm == OLDEST:  # On the newest, draftgate changes nothing in an engine with no drafter.
        models["soft-alone"] = soft
    with serve(
        {"models": models}, env={"TORCHINDUCTOR_CACHE_DIR": str(compiled)}, vllm=vllm
    ) as gateway:
        yield gateway


@pytest.fixture
def client(gateway):
    return gateway.client()


@latest
def test_a_draft_model_leaves_greedy_text_unchanged_and_counts_as_vllm_does(gateway):
    prompts = ["abc", "hello", "quiz"]
    before = gateway.metrics()
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda prompt: gateway.text(prompt, 30, model="tiny"), prompts))
    after = gateway.metrics()
    assert texts == [greedy_text(prompt, 30) for prompt in prompts]

    def risen(name, **labels):
        labels["model_name"] = "tiny"
        return after.get(f"{name}_total", **labels) - (before.get(f"{name}_total", **labels) or 0)

    known = expected_counts("draft_model", prompts, 30, 3)
    for ours, theirs, value in [
        ("output_tokens", "generation_tokens", 90),
        ("drafts", "spec_decode_num_drafts", known.drafts),
        ("draft_tokens", "spec_decode_num_draft_tokens", sum(known.drafted)),
        ("accepted_tokens", "spec_decode_num_accepted_tokens", sum(known.accepted)),
    ]:
        assert risen(f"draftgate_{ours}") == risen(f"vllm:{theirs}") == value
    for position, value in enumerate(known.accepted):
        assert risen("draftgate_position_accepted_tokens", position=position) == value
        assert risen("vllm:spec_decode_num_accepted_tokens_per_pos", position=position) == value
    assert risen("draftgate_decode_steps") == known.drafts
    assert risen("draftgate_decode_tokens") == 90 - len(prompts)
    assert risen("draftgate_allowed_draft_tokens") == 3 * known.drafts


@latest
def test_chat_gives_n_choices_stop_strings_logprobs_and_usage(client):
    text = greedy_text(CHAT_PROMPT_END, 12)
    raw = client.chat.completions.with_raw_response.create(
        **CHAT | {"temperature": 0.01}, n=2, stop=[text[6:8]], max_tokens=12, logprobs=True
    )
    answer = raw.parse()
    assert raw.headers["x-draftgate-drafter"] == "draft_model"
    assert [(c.message.content, c.finish_reason) for c in answer.choices] == [
        (text[:6], "stop")
    ] * 2
    assert answer.choices[0].logprobs.content[0].token == text[0]
    assert answer.usage.completion_tokens >= 16


@latest
def test_a_stream_carries_the_text_usage_and_acceptance(client):
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 20}
    *parts, last = client.chat.completions.create(**CHAT | {"model": "org/alias"}, **options)
    text = "".join(part.choices[0].delta.content or "" for part in parts)
    assert text == greedy_text(CHAT_PROMPT_END, 20)
    assert last.usage.completion_tokens == 20
    known = expected_counts("draft_model", CHAT_PROMPT_END, 20, 3)
    assert last.metrics["speculative_decoding"]["num_accepted_draft_tokens"] == sum(known.accepted)


@latest
@pytest.mark.parametrize("stream", [False, True])
def test_a_prediction_is_counted_in_usage_and_is_no_part_of_the_prompt(client, stream):
    truth = greedy_text(CHAT_PROMPT_END, 20)
    parts = [{"type": "text", "text": text} for text in (truth[:10], "???")]
    fields = CHAT | {"max_tokens": 20, "prediction": {"type": "content", "content": parts}}
    if stream:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(**fields, **options)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    else:
        text = (last := client.chat.completions.create(**fields)).choices[0].message.content
    plain = client.chat.completions.create(**CHAT, max_tokens=1).usage
    assert (text, last.usage.prompt_tokens) == (truth, plain.prompt_tokens)
    # At length 3 the model writes every fourth token itself, so seven of the ten are drafted.
    details = last.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (7, 2)


def test_a_prediction_of_another_shape_gets_a_400_that_shows_the_right_one(client):
    with pytest.raises(openai.BadRequestError, match="`prediction` must be"):
        client.chat.completions.create(**CHAT, prediction="the text")


@latest
def test_an_answer_follows_its_json_schema(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
    answer = client.chat.completions.create(**CHAT, response_format=wanted, max_tokens=100)
    assert json.loads(answer.choices[0].message.content).keys() == {"ok", "word"}


@pytest.mark.parametrize("stream", [False, True])
@latest
def test_a_tool_is_called(client, stream):
    function = {"name": "report", "parameters": SCHEMA, "strict": True}
    tool = {"type": "function", "function": function}
    named = {"type": "function", "function": {"name": "report"}}
    answer = client.chat.completions.create(
        **CHAT, tools=[tool], tool_choice=named, max_tokens=150, stream=stream
    )
    messages = [part.choices[0].delta for part in answer] if stream else [answer.choices[0].message]
    calls = [call.function for message in messages for call in message.tool_calls or ()]
    assert calls[0].name == "report"
    assert json.loads("".join(call.arguments or "" for call in calls)).keys() == {"ok", "word"}


@latest
def test_the_other_routes_are_relayed(gateway, client):
    def post(route, **body):
        return gateway.http.post(route, json={"model": "tiny", **body}).raise_for_status()

    text = greedy_text(CHAT_PROMPT_END, 16)
    asked = {"model": "tiny", "input": "hi", "max_output_tokens": 16, "temperature": 0}
    assert client.responses.create(**asked).output_text == text
    events = client.responses.create(**asked, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == text
    message = post("/v1/messages", **CHAT, max_tokens=16).json()
    assert message["content"][0]["text"] == text
    assert "event: message_stop" in post("/v1/messages", **CHAT, max_tokens=4, stream=True).text
    counted = post("/v1/messages/count_tokens", messages=CHAT["messages"]).json()
    assert counted["input_tokens"] > len("hello")
    tokens = post("/tokenize", prompt="héllo").json()["tokens"]
    assert post("/detokenize", tokens=tokens).json()["prompt"] == "héllo"


def test_models_are_listed_and_an_unknown_one_gets_404(client):
    assert [card.id for card in client.models.list()] == ["tiny", "org/alias", "soft", "soft-alone"]
    assert client.models.retrieve("org/alias").max_model_len == ENGINE["max_model_len"]
    with pytest.raises(openai.NotFoundError, match="tiny, org/alias, soft, soft-alone"):
        client.chat.completions.create(**CHAT | {"model": "other"})


@latest
def test_vllms_own_errors_pass_through(client):
    with pytest.raises(openai.BadRequestError, match="max"):
        client.chat.completions.create(**CHAT, max_tokens=10**6, stream=True)


def test_a_body_with_a_bom_and_no_content_type_is_served(gateway):
    body = b'{"model": "tiny", "prompt": "a", "max_tokens": 3, "temperature": 0}'
    response = gateway.http.post("/v1/completions", content=codecs.BOM_UTF8 + body)
    assert response.json()["choices"][0]["text"] == "bcd"


@latest
@latest
@pytest.mark.parametrize(("encoding", "library"), [("gzip", gzip), ("zstd", zstd)])
def test_a_compressed_body_gets_the_answer_of_a_plain_one(gateway, encoding, library):
    body = {"model": "tiny", "prompt": "abc", "max_tokens": 5, "temperature": 0}
    content = library.compress(json.dumps(body).encode())
    headers = {"Content-Encoding": encoding}
    answer = gateway.http.post("/v1/completions", content=content, headers=headers)
    assert answer.json()["choices"][0]["text"] == greedy_text("abc", 5)


@latest
def test_anthropics_sdk_gets_an_answer_and_an_error_with_their_ids(gateway):
    messages = anthropic.Anthropic(base_url=gateway.url, api_key="none").messages
    asked = {"messages": CHAT["messages"], "max_tokens": 4}
    with messages.stream(model="tiny", **asked) as stream:
        assert stream.get_final_message().usage.output_tokens == 4 and stream.request_id
    with pytest.raises(anthropic.NotFoundError) as caught:
        messages.create(model="other", **asked)
    assert caught.value.request_id == caught.value.body["request_id"]


def test_a_client_that_leaves_frees_its_engine_slot(gateway, client):
    def generated():
        return gateway.metrics().get("vllm:generation_tokens_total", model_name="tiny")

    before = generated()
    with client.chat.completions.create(**CHAT, max_tokens=900, stream=True) as stream:
        next(iter(stream))
    wait_for(lambda: gateway.metrics().get("vllm:num_requests_running", model_name="tiny") == 0)
    assert generated() - before < 900


@pytest.mark.parametrize("model", SOFT)
def test_sampled_tokens_follow_the_no_drafter_distribution(gateway, vllm, model):
    n = 64 if vllm == OLDEST else 32  # The interpreter takes the sequences one by one.
    temperature, prompt = 0.8, "abcabbcacabccaab"
    answer = gateway.complete(prompt, 24, model=model, temperature=temperature, n=n, seed=1)
    seen = Counter(pair for c in answer["choices"] for pair in pairwise(prompt[-1] + c["text"]))
    assert {after for _, after in seen} == set("abc")
    chi_square = 0
    for before, row in SOFT_TABLE.items():
        weights = {after: math.pow(p, 1 / temperature) for after, p in row.items()}
        total = sum(seen[before, after] for after in row)
        for after, weight in weights.items():
            expected = total * weight / sum(weights.values())
            chi_square += (seen[before, after] - expected) ** 2 / expected
    # The 99.9th percentile at 6 degrees of freedom.
    assert chi_square < 22.46
    if model == "soft":
        assert 0.05 < gateway.metrics().get("draftgate_acceptance_rate", model_name=model) < 0.95


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"prompt": ["a"] * 1024, "n": 128}, "too_many_sequences"),
        ({"prompt": ["a"] * 1024, "n": 128, "use_beam_search": True}, "too_many_sequences"),
        ({"prompt": "a", "unknown": [0] * 4_000_000}, "too_many_values"),
    ],
    ids=["sequences", "beams", "values"],
)
def test_a_request_past_a_default_limit_is_refused_by_its_name(gateway, fields, code):
    response = gateway.http.post("/v1/completions", json={"model": "soft", **fields})
    assert (response.status_code, response.json()["error"]["code"]) == (400, code)


@pytest.mark.parametrize(
    "fields",
    [
        {"vllm_xargs": {"a": [[]] * 1000}},
        {"vllm_xargs": {str(key): {} for key in range(1000)}},
        {"prompt": [1, *[0.5] * 1000]},
    ],
    ids=["list", "mapping", "ids"],
)
@latest
def test_vllm_describes_the_first_bad_item_and_not_each(gateway, fields):
    response = gateway.http.post("/v1/completions", json={"model": "soft", "prompt": "a", **fields})
    assert response.status_code == 400
    assert int(response.json()["error"]["message"].split()[0]) < 20


def test_a_large_body_that_asks_for_http2_is_answered(gateway):
    body = {"model": "tiny", "prompt": "abc", "max_tokens": 5, "temperature": 0, "x": "x" * 2**23}
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    response = gateway.http.post("/v1/completions", json=body, headers=headers)
    assert response.json()["choices"][0]["text"] == greedy_text("abc", 5)
    wait_for(lambda: gateway.metrics().get("draftgate_buffered_bytes") == 0)


@pytest.mark.parametrize("stream", [False, True])
@latest
def test_an_answer_that_a_stop_string_ends_has_its_acceptance(gateway, stream):
    body = {"model": "tiny", "prompt": "abc", "max_tokens": 40, "temperature": 0}
    body |= {"stop": greedy_text("abc", 12)[-2:], "stream": stream}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    response = gateway.http.post("/v1/completions", json=body)
    *_, last = logprobs.events(response) if stream else [response.json()]
    assert last["usage"]["completion_tokens"] < 20
    assert last["metrics"]["speculative_decoding"]["mean_acceptance_length"] > 1


def assert_soft_logprobs(found, letters):
    """From the second position on, where the letter before is known."""
    assert len(found) > 1
    for (before, _), (token, beside) in pairwise(found):
        known = {letter: math.log(SOFT_TABLE[before][letter]) for letter in {token, *letters}}
        assert beside == pytest.approx(known, abs=1e-3)


@pytest.mark.parametrize("model", SOFT)
@pytest.mark.parametrize("route", [logprobs.COMPLETIONS, logprobs.CHAT])
@pytest.mark.parametrize("stream", [False, True])
def test_named_tokens_get_their_logprobs(gateway, model, route, stream):
    assert_soft_logprobs(logprobs.named(gateway, model, "abcabc", "ca", route, stream), "ca")


@pytest.mark.parametrize("model", SOFT)
@pytest.mark.parametrize(("top", "letters"), [(3, "a"), (0, "cab")])
def test_named_and_top_logprobs_share_a_batch(gateway, model, top, letters):
    with logprobs.bystander(gateway, model, "abcabc", top) as beside:
        assert_soft_logprobs(logprobs.named(gateway, model, "cabcab", letters), letters)
    assert_soft_logprobs(beside, "abc"[:top])


def test_a_long_prompts_tokens_are_ranked(gateway):
    assert gateway.model("soft")["patches"]["rank_in_blocks"] == "applied"
    prompt = "aabbccacbab" * 4
    [choice] = gateway.complete(prompt, 1, model="soft", prompt_logprobs=0)["choices"]
    ranks = [each["rank"] for place in choice["prompt_logprobs"][1:] for each in place.values()]
    rows = [(SOFT_TABLE[before], token) for before, token in pairwise(prompt)]
    assert ranks == [sum(p >= row[token] for p in row.values()) for row, token in rows]


@pytest.mark.parametrize("model", ["soft-alone", "soft"])
def test_an_eager_engine_compiles_nothing(gateway, compiled, model):
    fields = {"logprobs": 2, "prompt_logprobs": 1, "temperature": 1, "top_k": 2, "top_p": 0.9}
    fields |= {"presence_penalty": 0.5, "repetition_penalty": 1.1, "bad_words": ["cc"]}
    gateway.complete("abcabc", 3, model=model, structured_outputs={"regex": "[abc]+"}, **fields)
    assert not [path for path in compiled.rglob("*") if path.is_file()]
