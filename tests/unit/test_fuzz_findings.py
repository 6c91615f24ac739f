"""What `make fuzz` found, and its seeds, so that its targets keep working without atheris."""

import importlib

import pytest

from draftgate.config.load import load
from draftgate.drafters.checkpoints.checkpoint import Checkpoint
from draftgate.drafters.checkpoints.files import LocalFiles
from draftgate.errors import ConfigError
from draftgate.gateway.body.read import inspect
from draftgate.gateway.errors import ApiError
from draftgate.gateway.relay.sse import error_status
from draftgate.prompts.sample import load_prompts, load_sample
from fuzz import TARGETS
from tests.unit.checkpoints import TARGET, write


def nested(depth):
    return "[" * depth + "]" * depth


def short(value):
    return ascii(value)[:40]


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_its_seeds(name, tmp_path):
    target = importlib.import_module(f"fuzz.{name}")
    for seed in (b"", *target.SEEDS):
        target.check(seed, tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"m --x {'[' * 5000}", "--x is nested more than 64"),
        (f'm --x {{"a":{nested(300)}}}', "--x is nested more than 64"),
        (f"m --x{'.a' * 300} 1", "--x is nested more than 64"),
        (f"m --x{'.a' * 5000}+ 1", "--x is nested more than 64"),
        (f"m -sc {'[' * 5000}", "--speculative-config is nested"),
        (f'm -sc {{"method":"ngram","candidate_lengths":"{"[" * 5000}"}}', "is nested"),
        (f"m --allowed-origins {'[' * 5000}", "--allowed-origins is nested"),
        (f'm --lora-modules {{"a":{"[" * 5000}', "--lora-modules is nested"),
        (f'm -sc {{"a":{"9" * 5000}}}', "a number too long"),
        ("m --middleware --middleware b", "--middleware needs a value"),
        ("m --x.y NaN", "--x holds NaN or an infinity"),
        ('m --x {"y":[1e999]}', "--x holds NaN or an infinity"),
        ('m --x {"y":"\\ud800"}', "--x holds characters that are not UTF-8"),
        ("m --chat-template caf\udce9", "--chat-template holds characters that are not UTF-8"),
        ("m --caf\udce9", "not UTF-8"),
        ("caf\udce9", "--model holds characters that are not UTF-8"),
    ],
    ids=short,
)
def test_a_flag_that_would_not_reach_the_engine_as_written_is_refused(line, cause):
    with pytest.raises(ConfigError, match=cause):
        load(line.split(), {})


@pytest.mark.parametrize(
    ("value", "cause"),
    [(".inf", "an infinity"), ('"\\ud800"', "not UTF-8"), (nested(100), "is nested")],
    ids=short,
)
def test_so_is_an_option_in_a_file(tmp_path, value, cause):
    (file := tmp_path / "c.yaml").write_text(
        f"models:\n  m: {{model: m, engine: {{x.y: {value}}}}}"
    )
    with pytest.raises(ConfigError, match=f"line 2: .*--x .*{cause}"):
        load([], {}, file)


def test_a_middleware_replaces_what_is_no_list_of_them():
    config = load(["m", "--no-middleware", "--middleware", "b"], {}).config
    assert config.models["m"].engine == {"middleware": ["b"]}


@pytest.mark.parametrize("text", ["9" * 5000 + "k", "{%if%}", "[inf"], ids=short)
def test_what_only_looks_like_a_size_or_json_stays_text(text):
    assert load(["m", "--x.y", text], {}).config.models["m"].engine == {"x": {"y": text}}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", f"prompt,stop\na,{'[' * 5000}"),
        ("p.csv", f"prompt,tools\na,{nested(600)}"),
        ("p.csv", f"messages\n{'[' * 5000}"),
        ("p.jsonl", f'{{"prompt":"a","tools":{nested(600)}}}'),
    ],
    ids=short,
)
def test_a_prompt_too_deep_to_be_sent_is_refused_with_its_line(tmp_path, name, text):
    (file := tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=r"line \d: it is nested more than 512"):
        load_prompts(file)


def test_a_captured_request_too_deep_to_be_sent_is_skipped(tmp_path):
    start = '{"draftgate_capture":1,"url":"/v1/completions","body":{"prompt":"a","tools":'
    (file := tmp_path / "t.jsonl").write_text(
        "".join(f"{start}{nested(n)}}}}}\n" for n in (499, 600))
    )
    sample = load_sample(file)
    assert sample.total == 1 and "1 cut off or damaged" in sample.notes[0]


def test_no_character_in_a_cell_is_taken_for_the_end_of_the_table(tmp_path):
    (file := tmp_path / "p.csv").write_bytes("prompt\n\uffff\na\uffff\nb\n".encode())
    assert [prompt.content for prompt in load_prompts(file)] == ["\uffff", "a\uffff", "b"]


@pytest.mark.parametrize("body", ["{}".encode("utf-16")[:-1], b'{"model":"\xe9"}'])
def test_a_body_in_another_encoding_is_told_so(body):
    with pytest.raises(ApiError, match="Encode it as UTF-8"):
        inspect(body, 5, 100)


def test_a_number_too_long_to_read_is_named():
    with pytest.raises(ApiError, match="a number is too long"):
        inspect(b'{"n":%b}' % (b"9" * 5000), 5, 100)


def test_an_error_event_too_deep_to_read_is_still_an_error():
    assert error_status(b'data: {"error":%b\n\n' % (b"[" * 5000)) == 500


def test_a_header_s_metadata_is_no_tensor(tmp_path):
    write(tmp_path, TARGET, {"a": [1]})
    assert Checkpoint("c", LocalFiles(tmp_path)).find_tensor(bool).name == "a"
