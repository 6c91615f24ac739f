import json
import os
import subprocess
import sys

import pytest

from draftgate.capture.records import CHAT, COMPLETIONS, RESPONSES, Sample, to_line
from draftgate.cli.main import main
from draftgate.host import installed
from draftgate.measuring import load
from draftgate.measuring.requests import Defaults, Screening
from draftgate.prompts.sample import SAMPLE_SIZE, load_prompts
from tests.unit.test_prompt_shapes import ASK, SYSTEM, USER, as_jsonl

COMMAND = [sys.executable, "-m", "draftgate", "prompts"]
RECORDS = [
    {"id": 1, "prompt": "Hi", "max_tokens": 500},
    {"messages": [SYSTEM, USER], "temperature": 0.5, "max_tokens": 20},
    {"prompt": ""},
    {"url": "/v1/completions", "body": {"prompt": "Once"}},
]


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert main(["prompts", *map(str, words)]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def file(tmp_path):
    as_jsonl(path := tmp_path / "p.jsonl", RECORDS)
    return path


def captured(model, tenant, route=CHAT, adapter=None, **body):
    sample = Sample(route, adapter, tenant, 0, json.dumps(body).encode())
    return to_line(model, sample, str, keep_unstored=False)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "traffic").mkdir()
    (folder / "a.jsonl").write_bytes(
        captured("chat", "shop", messages=[USER])
        + captured("code", "ci", COMPLETIONS, prompt="def")
        + captured("chat", "ads", adapter="sql", messages=[USER], max_tokens=9)
        + captured("chat", "shop", messages=[USER])[:60]
    )
    return folder


def bodies(output):
    return list(map(json.loads, output.out.splitlines()))


def test_it_shows_the_format_the_counts_the_lengths_and_the_first_prompts(run, file):
    assert run(file).out.splitlines() == [
        "Format:     JSONL",
        "Records:    4",
        "Skipped:    1 empty",
        "",
        "Read from:  `prompt` and `messages`",
        "Not sent:   id, url",
        "Prompts:    3",
        "Characters: 2 to 21, median 4",
        "Messages:   1 to 2, median 1",
        "Max tokens: 20 to 500, median 256",
        "Settings:   max_tokens (2), temperature (1)",
        "",
        "line 1",
        '  user: "Hi"',
        "  max_tokens = 500",
        "",
        "line 2",
        '  system: "Be brief."',
        '  user: "Name a fish."',
        "  temperature = 0.5",
        "  max_tokens = 20",
        "",
        "line 4",
        '  raw text: "Once"',
    ]


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("p.jsonl", '["a"]', "JSON"),
        ("P.CSV", "\ufeffPROMPT\r\n\r\na\r\n", "CSV"),
        ("p.txt", "id\tprompt\n1\ta\n", "a table"),
        ("p.txt", "a\n", "one prompt a line"),
    ],
)
def test_the_format_is_named(run, tmp_path, name, text, named):
    (path := tmp_path / name).write_bytes(text.encode())
    assert run(path).out.startswith(f"Format:     {named}\nRecords:    1\n")


def test_json_is_each_body_in_the_files_order_and_the_rest_goes_to_stderr(run, file):
    output = run(file, "--json")
    assert bodies(output) == [
        {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 500},
        {"messages": [SYSTEM, USER], "temperature": 0.5, "max_tokens": 20},
        {"prompt": "Once", "temperature": 0, "max_tokens": 256},
    ]
    assert output.err == "Skipped 1 of the records: 1 empty.\n"


def test_tunes_options_give_the_bodies_of_its_measurements(run, file):
    found = bodies(run(file, "--json", "--raw", "--temperature", 0.9, "--max-tokens", 300))
    assert found[0] == {"prompt": "Hi", "temperature": 0.9, "max_tokens": 300}
    screening = Screening(True, [4096] * 3, [])
    requests = screening.requests(load_prompts(file), Defaults(True, 0.9, 300))
    size = load.size_for(requests, 3, seconds=1, fixed=300, prefill=1, step=1)
    sent = [request.body for request in load.batch(requests, size, 0)]
    assert [body | {"cache_salt": sent[0]["cache_salt"]} for body in found] == sent


def test_the_encoding_can_be_given(run, tmp_path):
    (path := tmp_path / "p.txt").write_bytes("Привет".encode("koi8-r"))
    assert '"Привет"' in run(path, "--encoding", "koi8-r").out


def test_a_folder_is_shown_model_by_model_with_its_adapters_and_tenants(run, folder):
    head, chat, code = run(folder).out.split("Model:")
    assert "Records:    4\nSkipped:    1 cut off or damaged\n" in head
    assert "requests of 2 models" in head
    assert "Adapters:   sql (1)\nTenants:    shop (1), ads (1)\nPrompts:    2\n" in chat
    assert "Routes:     /v1/completions (1)\nTenants:    ci (1)\nPrompts:    1\n" in code
    assert len(bodies(run(folder, "--json"))) == 3


def test_one_model_of_a_folder_can_be_picked(run, folder, file):
    assert bodies(run(folder, "--json", "--served-model-name", "chat")) == [
        {"messages": [USER], "temperature": None, "max_tokens": 256},
        {"messages": [USER], "temperature": None, "max_tokens": 9, "model": "sql"},
    ]
    assert "Name one of chat, code" in run(folder, "--only", "other", status=2).err
    assert "no captured traffic" in run(file, "--only", "chat", status=2).err


def test_with_no_vllm_the_requests_that_need_it_are_counted(run, folder, file, monkeypatch):
    monkeypatch.setattr(installed, "vllm_version", lambda: "")
    (folder / "b.jsonl").write_bytes(captured("chat", "shop", RESPONSES, input=ASK))
    as_jsonl(file, [{"input": ASK, "reasoning": {"effort": "low"}}, *RECORDS])
    for path in (folder, file):
        output = run(path, "--json")
        assert len(bodies(output)) == 3
        assert "1 in the Responses or Anthropic form, which takes vLLM" in output.err


def test_nothing_to_show_is_an_error_with_its_cause(run, tmp_path):
    assert "holds no captured requests" in run(tmp_path, status=2).err
    assert "No such file" in run(tmp_path / "gone.csv", status=2).err


def test_no_text_reaches_the_terminal_as_a_control_code(run, folder, file):
    text = "a\x1b[2J\x9b\r\x7f\u202eb"
    (folder / "b.jsonl").write_bytes(captured(text, text, adapter=text, messages=[{"role": text}]))
    skipped = {"call_type": f"embedding{text}"}
    as_jsonl(file, [{"prompt": text + "\ud800", "stop": text}, skipped])
    outputs = [run(path, *flags) for path in (file, folder) for flags in ([], ["--json"])]
    assert bodies(outputs[1])[0]["stop"] == text
    as_jsonl(file, [skipped])
    for output in (*outputs, run(file, status=2)):
        shown = (output.out + output.err).replace("\n", "")
        assert shown.isprintable() and "[2J" in shown


def test_every_prompt_is_printed_and_not_only_a_runs_draw(run, tmp_path):
    (path := tmp_path / "p.txt").write_text("a\n" * (SAMPLE_SIZE + 1))
    assert len(bodies(run(path, "--json"))) == SAMPLE_SIZE + 1
    assert "1,025, of which `tune` draws 1,024" in run(path).out


def test_it_reads_a_pipe_and_ends_quietly_when_its_reader_has_left():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as gone:
        ended = subprocess.run(
            [*COMMAND, "/dev/stdin"], input=b"Hi\n", stdout=gone, stderr=subprocess.PIPE, timeout=60
        )
    assert (ended.returncode, ended.stderr) == (141, b"")
