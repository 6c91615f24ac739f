"""Logs' exports and training sets, in which the chat lies under some other name."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.errors import ConfigError
from draftgate.prompts.records import read_record
from draftgate.prompts.sample import load_prompts, load_sample
from tests.unit.test_prompt_shapes import ASK, BOT, SAVERS, SYSTEM, TOOLS, USER, as_jsonl

AGAIN = {"role": "user", "content": "Another?"}
CHAT = [SYSTEM, USER]


def observation(given, kind="GENERATION", **more):
    return {"id": "o", "traceId": "t", "type": kind, "input": given, "output": BOT, **more}


def logged(body, path="/v1/chat/completions"):
    return {"response_id": "r", "request_path": f"https://llm.test{path}", "request_body": body}


def parts(role, **values):
    content = [{"type": kind, "value": value} for kind, value in values.items()]
    return {"role": role, "content": content, "loss_weight": 0.0}


# Each record, with its prompt and its settings.
SHAPES = {
    "langfuse": (
        observation(CHAT, modelParameters={"temperature": "0.5", "maxTokens": 9}),
        CHAT,
        {"temperature": 0.5, "max_tokens": 9},
    ),
    "langfuse, quoted, with tools": (
        observation(json.dumps({"messages": CHAT, "tools": TOOLS})),
        CHAT,
        {"tools": TOOLS},
    ),
    "langfuse with no limit": (
        {"type": "GENERATION", "input": CHAT, "model_parameters": {"max_tokens": "Infinity"}},
        CHAT,
        {},
    ),
    "langfuse with the newer limit": (
        observation(CHAT, modelParameters={"max_tokens": "inf", "max_completion_tokens": 7}),
        CHAT,
        {"max_tokens": 7},
    ),
    "langfuse's text": (observation(ASK, usage={"input": 4}), ASK, {}),
    "langfuse's text as JSON": (observation(json.dumps('Say "cod"')), 'Say "cod"', {}),
    "langfuse's responses": (
        observation(json.dumps({"instructions": SYSTEM["content"], "input": ASK})),
        CHAT,
        {},
    ),
    "langfuse's langchain": (
        observation(json.dumps([*CHAT, {"role": "tool", "content": TOOLS[0]}])),
        CHAT,
        {"tools": TOOLS},
    ),
    "langfuse's trace": (
        {"bookmarked": False, "input": {"args": [], "kwargs": {"messages": CHAT}}},
        CHAT,
        {},
    ),
    "helicone": (
        logged({"messages": CHAT, "top_p": 0.5}) | {"response_body": {"messages": [AGAIN]}},
        CHAT,
        {"top_p": 0.5},
    ),
    "helicone with an empty list": (logged({"messages": CHAT}) | {"asset_ids": []}, CHAT, {}),
    "helicone on azure": (
        logged({"messages": CHAT}, "/openai/deployments/search-bot/chat/completions"),
        CHAT,
        {},
    ),
    "helicone's text that is JSON": (
        logged({"input": '{"text": "cod"}'}, "/v1/responses"),
        '{"text": "cod"}',
        {},
    ),
    "openai's preferences": (
        {"input": {"messages": CHAT, "tools": TOOLS}, "preferred_output": [BOT]},
        CHAT,
        {"tools": TOOLS},
    ),
    "history": (
        {"system": SYSTEM["content"], "instruction": "Another?", "history": [[ASK, "Cod."]]},
        [*CHAT, BOT, AGAIN],
        {},
    ),
    "history as messages": ({"query": "Another?", "history": [USER, BOT]}, [USER, BOT, AGAIN], {}),
    "no history": ({"instruction": ASK, "history": []}, ASK, {}),
    "parts": (
        {
            "messages": [
                parts("user", text=ASK),
                parts("assistant", reasoning="Hm.", text="Cod."),
                parts("user", text="Another?"),
                parts("assistant", reasoning="Hm.", text="Eel."),
            ]
        },
        [USER, BOT | {"reasoning": "Hm."}, AGAIN],
        {},
    ),
    "parts of a pair": (
        {
            "chosen_messages": [parts("user", text=ASK), parts("assistant", text="Cod.")],
            "rejected_messages": [parts("user", text=ASK), parts("assistant", text="Cat.")],
        },
        [USER],
        {},
    ),
    "an input that is the subject": (
        {"instruction": "Indent", "input": json.dumps(CHAT), "type": "TOOL"},
        f"Indent\n\n{json.dumps(CHAT)}",
        {},
    ),
    "a prompt that is JSON": ({"prompt": json.dumps(CHAT)}, json.dumps(CHAT), {}),
    "a type of the user's own": ({"type": "tool", "input": ASK}, ASK, {}),
}


def read(path):
    return [(prompt.content, prompt.settings) for prompt in load_prompts(path)]


@pytest.mark.parametrize("suffix", SAVERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_chat_is_found_with_its_settings_in_every_format(tmp_path, shape, suffix):
    record, content, settings = SHAPES[shape]
    SAVERS[suffix](path := tmp_path / f"p.{suffix}", [record] * 2)
    assert read(path) == [(content, settings)] * 2


def test_cells_that_an_exporter_quoted_twice_are_read(tmp_path):
    def saved(**cells):
        csv.writer(text := io.StringIO()).writerows([cells, cells.values()])
        (path := tmp_path / "p.csv").write_text(text.getvalue())
        return path

    body = json.dumps({"messages": CHAT, "user": ""})
    assert read(saved(id="r", request_body=body.replace('"', '""'))) == [(CHAT, {})]
    assert read(saved(traceId='"t"', type='"GENERATION"', input=json.dumps(body))) == [(CHAT, {})]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (observation({"messages": CHAT}, "CHAIN"), "of type CHAIN"),
        (observation(ASK, "span"), "of type SPAN"),
        ({"type": "EVENT", "tags": []}, "of type EVENT"),
        (observation(ASK, provided_model_name="text-embedding-3"), "for text-embedding-3"),
        (observation('{"args": [], "kwargs": {"id": 1}}'), "logged with no messages or prompt"),
        *((observation(nothing), "empty") for nothing in (None, "", "null", "\\N")),
        (logged({"input": ASK}, "/v1/moderations"), "for https://llm.test/v1/moderations"),
        (logged({"contents": [{"parts": []}]}), "logged with no messages or prompt"),
        (logged(None) | {"asset_ids": []}, "logged with no messages or prompt"),
    ],
)
def test_a_logs_row_that_is_no_request_for_text_is_skipped_and_counted(tmp_path, record, reason):
    as_jsonl(path := tmp_path / "p.jsonl", [record, observation(CHAT)])
    sample = load_sample(path)
    assert [prompt.content for prompt in sample.prompts] == [CHAT]
    assert sample.notes[0].startswith(f"Skipped 1 of the records: 1 {reason}")


def test_a_page_of_an_api_and_a_logged_completion_are_read(tmp_path):
    page = {"data": [logged({"prompt": "Once"}, "/v1/completions")], "error": None}
    as_jsonl(path := tmp_path / "p.json", [page, {"data": [], "error": None}])
    assert [(prompt.content, prompt.raw) for prompt in load_prompts(path)] == [("Once", True)]


def test_a_logged_anthropic_request_goes_to_vllm_for_its_form():
    turns = [USER | {"content": [{"type": "tool_result", "tool_use_id": "a", "content": "4"}]}]
    for record in (observation(json.dumps(turns)), logged({"messages": turns})):
        request = read_record("", record)[0]
        assert (request.route, request.body["messages"]) == ("/v1/messages", turns)


def test_calls_and_files_among_the_parts_get_the_form_of_a_chat(tmp_path):
    turns = [
        parts("user", image_url="https://fish.test/a.png", text=ASK),
        parts("assistant", tool_call='{"name": "dive", "arguments": {"depth": 3}}'),
        parts("tool", text="Cod."),
    ]
    as_jsonl(path := tmp_path / "p.jsonl", [{"messages": turns, "tools": json.dumps(TOOLS)}])
    [([asked, called, result], settings)] = read(path)
    assert asked["content"] == [
        {"type": "image_url", "image_url": {"url": "https://fish.test/a.png"}},
        {"type": "text", "text": ASK},
    ]
    [call] = called["tool_calls"]
    assert call["function"] == {"name": "dive", "arguments": '{"depth": 3}'}
    assert (result, settings) == ({"role": "tool", "content": "Cod."}, {"tools": TOOLS})
    as_jsonl(path, [{"messages": [parts("user", smell="salt")]}])
    with pytest.raises(ConfigError, match=r"line 1: a part is no text, call or file: .*smell"):
        load_prompts(path)


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"instruction": ASK, "history": "[['Hi', 'Hello']]"}, "`history` is not sent, and 1 of"),
        ({"instruction": ASK, "history": [["Hi"]]}, "`history` is not sent"),
        ({"instruction": ASK, "images": ["a.png"]}, "`images` is not sent"),
        ({"question": ASK, "context": "The sea"}, "`context` is not sent"),
        ({"input": '{"args": [1]}'}, "1 of the prompts look like JSON and are sent as text"),
        ({"input": str(CHAT)}, "look like JSON"),
    ],
)
def test_what_may_be_lost_or_misread_is_noted(tmp_path, record, note):
    as_jsonl(path := tmp_path / "p.jsonl", [record, {"instruction": ASK, "input": "", "id": 2}])
    sample = load_sample(path)
    assert sample.total == 2 and len(sample.notes) == 1 and note in sample.notes[0]


texts = st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip)
layers = st.tuples(st.sampled_from(["input", "request_body", "payload", "kwargs"]), st.booleans())


@given(texts, st.lists(layers, min_size=1, max_size=4))
def test_a_chat_is_found_under_any_names_whichever_of_them_hold_it_as_json(text, around):
    chat = [{"role": "user", "content": text}]
    record = {"messages": chat, "seed": 5}
    for name, is_quoted in around:
        record = {"id": 1, name: json.dumps(record) if is_quoted else record, "output": "x"}
    prompt = read_record("", record)[0]
    assert (prompt.content, prompt.settings) == (chat, {"seed": 5})


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4), texts)
def test_history_and_parts_give_the_same_turns_as_messages(history, question):
    said = [text for pair in history for text in pair] + [question]
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]
    alpaca = {"instruction": question, "history": json.dumps(history)}
    in_parts = {"messages": [parts(turn["role"], text=turn["content"]) for turn in chat]}
    assert read_record("", alpaca)[0].content == read_record("", in_parts)[0].content == chat


_KEYS = "input messages history request_body trace_id type value role content tools model payload"
_WORDS = ["", "user", "tool", "text", "tool_call", "reasoning", "SPAN", "a", "[", '"', "null"]
any_json = st.recursive(
    st.none() | st.integers(0, 1) | st.sampled_from(_WORDS),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=4)
        | inner.map(json.dumps)
    ),
)


@given(any_json)
def test_any_row_of_a_log_gives_prompts_or_a_message(tmp_path, monkeypatch, value):
    monkeypatch.setattr("draftgate.prompts.sample.as_chats", lambda found, _: [None] * len(found))
    for record in (observation(value), logged(value), {"prompt": ASK, "history": value}):
        as_jsonl(path := tmp_path / "p.jsonl", [record])
        try:
            assert all(content for content, _ in read(path))
        except ConfigError as error:
            assert "p.jsonl" in str(error)
