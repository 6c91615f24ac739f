"""Prompt files as common tools write them."""

import csv
import datetime
import io
import itertools
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from draftgate.errors import ConfigError
from draftgate.prompts.records import Skipped, read_record
from draftgate.prompts.sample import load_prompts, load_sample

ASK = "Name a fish."
USER, BOT = {"role": "user", "content": ASK}, {"role": "assistant", "content": "Cod."}
SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"depth": {"type": "number"}}}
TOOLS = [{"type": "function", "function": {"name": "dive", "parameters": SCHEMA}}]
PYTHONIC = {"type": "dict", "properties": {"depth": {"type": "float"}}}
REQUEST = {"messages": [USER], "temperature": 0.7}
# Each record, with its prompt and its settings.
SHAPES = {
    "alpaca": ({"instruction": ASK, "input": "", "text": f"### {ASK}\n### Cod."}, ASK, {}),
    "rendered chat": ({"conversations": [USER, BOT], "text": f"<u>{ASK}<a>Cod."}, [USER], {}),
    "a text that is no rendering": ({"instruction": "Sum up", "text": ASK}, ASK, {}),
    "a text with its topic": ({"text": ASK, "query": "fish"}, ASK, {}),
    "an answer with no template": (
        {"query": ASK, "answer": "Cod.", "text": f"{ASK} Cod."},
        ASK,
        {},
    ),
    "a call of no known kind": ({"call_type": "inbound", "prompt": ASK}, ASK, {}),
    "a route of no known kind": (
        {"url": "http://search/generate", "body": {"prompt": ASK}},
        ASK,
        {},
    ),
    "a function that is no tool": ({"prompt": ASK, "function": {"name": "main"}}, ASK, {}),
    "chat with anthropic's tools": (
        {"messages": [SYSTEM, USER], "tools": [{"name": "dive", "input_schema": SCHEMA}]},
        [SYSTEM, USER],
        {"tools": TOOLS},
    ),
    "wildbench": ({"conversation_input": [USER]}, [USER], {}),
    "mmvu": ({"question": ASK, "choices": {"A": "Cod", "B": "Cat"}}, f"{ASK} A.Cod B.Cat", {}),
    "zeta": ({"events": "Edited a.py", "input": ASK, "output": "x"}, f"Edited a.py\n\n{ASK}", {}),
    "a text with its page": ({"text": ASK, "url": "/fish"}, ASK, {}),
    "litellm payload": (
        {"call_type": "acompletion", "messages": [USER], "completion_tokens": 9}
        | {"model_parameters": {"top_p": 0.5, "extra_body": {"top_k": 3}}},
        [USER],
        {"top_p": 0.5, "top_k": 3, "max_tokens": 9},
    ),
    "litellm spend log": (
        {"call_type": "acompletion", "messages": "{}", "proxy_server_request": json.dumps(REQUEST)},
        [USER],
        {"temperature": 0.7},
    ),
    "litellm text": ({"call_type": "atext_completion", "messages": [USER]}, ASK, {}),
    "anthropic batch": (
        {"custom_id": "a", "params": REQUEST | {"stop_sequences": ["x"]}},
        [USER],
        {"temperature": 0.7, "stop": ["x"]},
    ),
    "arena-hard": ({"turns": [{"content": ASK}, {"content": "And?"}]}, ASK, {}),
    "arena": ({"conversation_a": [USER, BOT], "conversation_b": [USER, BOT]}, [USER], {}),
    "bfcl": (
        {"question": [[USER], [USER]], "function": [{"name": "dive", "parameters": PYTHONIC}]},
        [USER],
        {"tools": TOOLS},
    ),
    "xlam": (
        {
            "query": ASK,
            "tools": json.dumps([{"name": "dive", "parameters": PYTHONIC["properties"]}]),
        },
        ASK,
        {"tools": TOOLS},
    ),
    "vllm custom": ({"prompt": ASK, "output_tokens": 12}, ASK, {"max_tokens": 12}),
    "a limit beats a length": (
        {"prompt": ASK, "output_len": 12, "max_tokens": 5},
        ASK,
        {"max_tokens": 5},
    ),
    "blazedit": ({"code": "x = 1", "change_request": ASK}, f"{ASK}\n\nx = 1", {}),
}


def as_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def as_windows_json(path, records):
    path.write_bytes(json.dumps(records, indent=2).replace("\n", "\r\n").encode("utf-16"))


def as_parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


def as_spreadsheet(path, records):
    table = csv.writer(text := io.StringIO(), delimiter=";")
    table.writerow(records[0])
    for record in records:
        table.writerow(v if isinstance(v, str) else json.dumps(v) for v in record.values())
    path.write_bytes(text.getvalue().encode("utf-8-sig"))


SAVERS = {"jsonl": as_jsonl, "json": as_windows_json, "parquet": as_parquet, "csv": as_spreadsheet}
NO_COLUMN = [("anthropic batch", "csv"), ("a route of no known kind", "csv")]


@pytest.mark.parametrize(
    ("shape", "suffix"),
    [pair for pair in itertools.product(SHAPES, SAVERS) if pair not in NO_COLUMN],
)
def test_each_tools_records_give_the_prompt_and_its_settings(tmp_path, shape, suffix):
    record, content, settings = SHAPES[shape]
    SAVERS[suffix](path := tmp_path / f"p.{suffix}", [record] * 2)
    found = [(prompt.content, prompt.settings, prompt.raw) for prompt in load_prompts(path)]
    assert found == [(content, settings, shape == "litellm text")] * 2


def test_parquet_leaves_out_its_nulls_and_its_images(tmp_path):
    turns = [USER | {"binary": datetime.datetime(2026, 1, 2)}, BOT, USER]
    as_parquet(path := tmp_path / "train-00000-of-00001", [{"messages": turns, "image": b"\xff"}])
    [prompt] = load_prompts(path)
    assert prompt.content == [USER | {"binary": "2026-01-02 00:00:00"}, BOT, USER]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ConfigError, match="damaged Parquet"):
        load_prompts(path)


def test_what_was_read_and_skipped_is_said_and_the_prompt_is_not_stored(tmp_path):
    records = [
        {"url": "/v1/embeddings", "body": {"input": ["a", "b"]}},
        {"url": "/v1/chat/completions?x=1", "body": {"system": "Hi", "messages": [USER]}},
        {"call_type": "aembedding", "messages": "a"},
        {"call_type": "acompletion", "messages": [USER | {"content": "redacted-by-litellm"}]},
        {"prompt": ""},
        {"call_type": "acompletion", "messages": [USER | {"content": "a (litellm_truncated 9)"}]},
        {"prompt": "b"},
    ]
    as_jsonl(path := tmp_path / "p.jsonl", records)
    sample = load_sample(path)
    assert sample.summary == (
        f"Read 2 prompts in {path}, from `messages` and `prompt`. "
        f'The first, at line 2: "{ASK}", after 1 message'
    )
    assert sample.notes == [
        "Skipped 5 of the records: 1 for /v1/embeddings, which generates no text; "
        "1 for aembedding, which generates no text; 1 redacted; 1 empty; "
        "1 that the log cut short."
    ]


@pytest.mark.parametrize(
    "line",
    [
        "(EngineCore_DP0 pid=7) INFO 03-04 09:00:00 [core.py:1] Ready",
        "INFO 03-04 09:00:00 [logger.py:1] Received request",
        'INFO:     10.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200 OK',
        "2026-03-04 09:00:00 10.0.0.1 POST /v1/completions 200 0.1s model=m id=1",
        "2026-03-04T09:00:00Z ERROR engine crash",
    ],
)
def test_a_log_is_told_from_prompts_that_quote_one(tmp_path, line):
    (path := tmp_path / "p.txt").write_text(f"Starting\n{line}\n{line}\n")
    with pytest.raises(ConfigError, match="a server's log"):
        load_prompts(path)
    path.write_text(f"{ASK}\nERROR codes: list some\n{line}\n")
    assert len(load_prompts(path)) == 3


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("Расскажи, как рыбы дышат под водой.", "cp1251", "Windows-1251"),
        ("Wymień trzy ryby żyjące w Bałtyku.", "cp1250", "Windows-1250"),
        ("魚の名前を三つ教えてください。", "cp932", "cp932"),
        ("Où vit la morue ? Réponds brièvement.", "utf-16", "utf-16"),
    ],
)
def test_an_encoding_that_is_not_utf_8_is_named(tmp_path, text, encoding, named):
    (path := tmp_path / "p.csv").write_bytes(f"prompt\r\n{text}\r\n".encode(encoding))
    sample = load_sample(path)
    assert sample.prompts[0].content == text
    assert f"read as {named}" in sample.notes[0]


def test_a_given_encoding_beats_the_guess_and_damage_is_noted(tmp_path):
    (path := tmp_path / "p.txt").write_bytes("Привет".encode("koi8-r"))
    sample = load_sample(path, encoding="koi8-r")
    assert (sample.prompts[0].content, sample.notes) == ("Привет", [])
    assert "damaged" in load_sample(path, encoding="utf-8").notes[0]


def test_the_encoding_is_judged_by_the_whole_file(tmp_path):
    (path := tmp_path / "p.txt").write_bytes(b"Plain words.\n" * 30_000 + "Größe".encode("cp1252"))
    assert load_prompts(path)[-1].content == "Größe"


@pytest.mark.parametrize(
    ("record", "route"),
    [
        ({"messages": [USER], "tools": [{"type": "web_search_20250305", "name": "w"}]}, "messages"),
        ({"messages": [USER], "tools": TOOLS, "tool_choice": {"type": "auto"}}, "messages"),
        ({"input": ASK, "tools": [{"type": "web_search_preview"}]}, "responses"),
        ({"messages": [USER], "tools": TOOLS, "tool_choice": TOOLS[0]}, None),
        ({"messages": [USER | {"content": [{"type": "text", "text": ASK, "source": "x"}]}]}, None),
    ],
)
def test_only_what_a_chat_request_cannot_take_goes_to_vllm_for_its_form(record, route):
    assert getattr(read_record("", record)[0], "route", None) == (route and f"/v1/{route}")


def read(folder, name, text):
    (file := folder / name).write_text(text)
    return [prompt.content for prompt in load_prompts(file)]


def test_quotes_in_a_tsv_that_does_not_quote_its_cells_are_text(tmp_path):
    asked = ['"Hi" she said', '"To be or not', 'that is it"']
    assert read(tmp_path, "p.tsv", "prompt\tseed\n" + "".join(f"{a}\t4\n" for a in asked)) == asked


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_that_quotes_its_cells_gives_each_text_back(tmp_path, delimiter):
    rng = random.Random(delimiter)
    asked = ["x" + "".join(rng.choices('"",;\t|\n ab', k=12)) + "x" for _ in range(500)]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [("prompt", "seed"), *((each, 1) for each in asked)]
    )
    assert read(tmp_path, "p.csv", text.getvalue()) == asked


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('prompt,seed\n"Hi" she said,4\n', 'text follows "Hi"'),
        ("prompt,prompt\none,two\n", "two columns are named 'prompt'"),
    ],
)
def test_a_table_that_cannot_be_read_whole_is_refused(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path, "p.csv", text)


def test_a_logged_chat_that_was_cut_short_is_skipped():
    with pytest.raises(Skipped, match="cut short"):
        read_record("1", {"traceId": "t", "type": "GENERATION", "input": json.dumps([USER])[:-4]})


def test_langchains_type_is_a_role():
    prompt, *_ = read_record("1", {"messages": [{"type": "human", "content": ASK}]})
    assert prompt.content == [USER]
