import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.errors import ConfigError
from draftgate.prompts.sample import SAMPLE_SIZE, load_prompts, load_sample

TEXTS = ["Résumé this, please", "What is 2 + 2?"]
USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def contents(path):
    return [prompt.content for prompt in load_prompts(path)]


KINDS = {
    "prompt.jsonl": jsonl(*({"prompt": text} for text in TEXTS)),
    "question.jsonl": jsonl(*({"Question": text, "answer": "4"} for text in TEXTS)),
    "text.ndjson": jsonl(*({"id": 1, "text": text} for text in TEXTS)),
    "turns.jsonl": jsonl(*({"turns": [text, "And then?"]} for text in TEXTS)),
    "strings.jsonl": jsonl(*TEXTS),
    "lines-in.json": jsonl(*({"prompt": text} for text in TEXTS)),
    "indented.jsonl": "\n".join(json.dumps({"prompt": text}, indent=2) for text in TEXTS),
    "list.json": json.dumps(TEXTS),
    "keyed.json": json.dumps({"prompts": TEXTS}),
    "wrapped.json": json.dumps({"version": 1, "data": [{"prompt": text} for text in TEXTS]}),
    "no-extension": jsonl(*({"prompt": text} for text in TEXTS)),
    "commas.CSV": f'id,Prompt\n1,"{TEXTS[0]}"\n2,{TEXTS[1]}\n',
    "semicolons.csv": f"sep=;\nPrompts\n\nid;prompt\n1;{TEXTS[0]}\n;\n2;{TEXTS[1]}\n",
    "one-column.csv": f"prompt\n{TEXTS[0]}\n{TEXTS[1]}\n",
    "tabs.tsv": f"id\tquestion\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n",
    "spreadsheet.txt": f"id\tprompt\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n",
    "fenced.csv": f"```csv\nprompt\n{TEXTS[0]}\n{TEXTS[1]}\n```\n",
    "lines.txt": f"{TEXTS[0]}\n\n  \n{TEXTS[1]}",
}
SAVINGS = {
    "utf-8": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_file_gives_the_same_prompts_however_it_was_saved(saved, name, saving):
    assert contents(saved(name, SAVINGS[saving](KINDS[name]))) == TEXTS


def test_a_batch_file_keeps_each_requests_route_and_sampling(saved):
    chat = {"model": "gpt", "messages": [USER], "max_completion_tokens": 20, "n": 3, "stream": True}
    text = {"model": "gpt", "prompt": "Once", "temperature": 0.5, "stop": ["\n"]}
    path = saved(
        "batch.jsonl",
        jsonl(
            {"custom_id": "a", "url": "/v1/chat/completions", "body": chat},
            {"custom_id": "b", "url": "/v1/completions", "body": text},
        ),
    )
    assert [(p.place, p.content, p.settings, p.raw) for p in load_prompts(path)] == [
        ("line 1", [USER], {"max_tokens": 20}, False),
        ("line 2", "Once", {"temperature": 0.5, "stop": ["\n"]}, True),
    ]


def test_a_sharegpt_conversation_ends_at_its_last_question(saved):
    turns = [("gpt", "Welcome"), ("Human", "Hi"), ("gpt", "Hello"), ("human", "Why"), ("gpt", "So")]
    records = [
        {"conversations": [{"from": who, "value": text} for who, text in turns]},
        {"conversations": []},
    ]
    assert contents(saved("share.json", json.dumps(records))) == [
        [USER, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "Why"}]
    ]


def test_a_system_prompt_and_an_instructions_input_are_kept(saved):
    path = saved("p.jsonl", jsonl({"system": "Be brief", "instruction": "Sort", "input": "2 1"}))
    assert contents(path) == [
        [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Sort\n\n2 1"}]
    ]


def test_a_tables_settings_are_read_as_a_spreadsheet_writes_them(saved):
    table = 'Prompt;Temperature;Max Tokens;Stop\nA;0,7;1.200;"[""x""]"\nB;n/a;64.0;\n'
    assert [prompt.settings for prompt in load_prompts(saved("p.csv", table))] == [
        {"temperature": 0.7, "max_tokens": 1200, "stop": ["x"]},
        {"max_tokens": 64},
    ]


@pytest.mark.parametrize("line", ["Define these: cat, text, dog", "[INST] Hi", "# Title", "12"])
def test_a_plain_line_that_resembles_another_format_stays_a_prompt(saved, line):
    assert contents(saved("p.txt", f"{line}\nNext\n")) == [line, "Next"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b\n', "starts on line 3 is not valid"),
        ("p.jsonl", '{"prompt": "a"}\n{"title": "b"}', r"line 2: found no messages.*\(title\)"),
        ("p.jsonl", '{"prompt": [1, 2]}', "line 1: `prompt` must be text"),
        ("p.jsonl", '{"prompt": "a", "top_p": 9}', "top_p is 9: give a number from 0 to 1"),
        ("p.jsonl", '{"prompt": "a", "max_tokens": 1.5}', "give a whole number from 1"),
        ("p.json", '[{"messages": [{"role": "usr", "content": "a"}]}]', "item 1: .*'usr'"),
        ("p.json", '[{"messages": [{"role": "user"}]}]', "no `content`"),
        ("p.json", "[" * 100_000, "too deeply nested"),
        ("p.csv", "id,title\n1,a\n", "no column is named"),
        ("p.csv", "id,prompt\n1,a\n2,b, c\n", "line 3 has 3 cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "quote on line 2 is never closed"),
        ("p.xlsx", b"PK\x03\x04\x14", "export the prompts as CSV"),
        ("p.jsonl.gz", b"\x1f\x8b\x08", "cannot read"),
        ("p.txt", "\n \n", "holds no prompts"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(saved, name, content, message):
    with pytest.raises(ConfigError, match=message):
        load_prompts(saved(name, content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.jsonl: No such file"):
        load_prompts(tmp_path / "gone.jsonl")


texts = st.lists(st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip), min_size=1)


@given(texts)
def test_any_text_survives_jsonl(saved, written):
    assert contents(saved("p.jsonl", jsonl(*({"prompt": text} for text in written)))) == written


@given(st.lists(st.text('ab ,;"\n\té').map(lambda text: f"<{text}>"), min_size=1))
def test_any_cell_survives_csv(saved, written):
    table = io.StringIO()
    csv.writer(table).writerows([("id", "prompt"), *enumerate(written)])
    assert contents(saved("p.csv", table.getvalue())) == written


json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["", "user", "a"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["prompt", "messages", "role", "content", "body", "top_k", "x"]), inner
        )
    ),
)


@given(json_values)
def test_any_json_gives_prompts_or_a_message(saved, value):
    try:
        assert all(contents(saved("p.json", json.dumps(value))))
    except ConfigError as error:
        assert "p.json" in str(error)


def test_a_large_file_is_sampled_from_end_to_end_and_the_same_way_each_time(saved):
    path = saved("p.jsonl", jsonl(*({"prompt": str(number)} for number in range(100_000))))
    sample = load_sample(path)
    drawn = {int(prompt.content) for prompt in sample.prompts}
    assert (sample.total, len(drawn)) == (100_000, SAMPLE_SIZE)
    assert {number // 10_000 for number in drawn} == set(range(10))
    assert load_sample(path).digest == sample.digest


def test_the_built_in_set_needs_no_file():
    sample = load_sample(None)
    assert (sample.source, len(sample.prompts)) == (None, 16)


def test_a_table_inside_a_cell_is_no_header(saved):
    cell = "Turn this into JSON:\nid,text\n1,hello"
    assert contents(saved("p.csv", f'prompt\nName a fish\n"{cell}"\n')) == ["Name a fish", cell]


def test_no_part_of_a_prompt_is_silently_dropped(saved):
    dolly = {"instruction": "Sum up", "context": "A text"}
    responses = {"body": {"input": "Hi", "text": {"format": {"type": "text"}}}}
    assert contents(saved("p.jsonl", jsonl(dolly, responses))) == ["Sum up\n\nA text", "Hi"]
    with pytest.raises(ConfigError, match="holds 2 texts"):
        contents(saved("p.jsonl", jsonl({"prompt": TEXTS})))


def test_settings_that_vllm_would_refuse_never_reach_it(saved):
    assert load_prompts(saved("p.csv", "prompt,stop,ignore_eos\nHi,N/A,NULL\n"))[0].settings == {}
    with pytest.raises(ConfigError, match="top_p is 0"):
        contents(saved("p.jsonl", jsonl({"prompt": "Hi", "top_p": 0})))
