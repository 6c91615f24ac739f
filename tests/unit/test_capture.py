"""What capture keeps, where it keeps it, and how it reads back."""

import argparse
import errno
import json
import os
import random
import resource
import signal
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.capture.files import CaptureFiles
from draftgate.capture.recorder import Recorder
from draftgate.capture.records import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Sample,
    Unstored,
    to_line,
)
from draftgate.cli.inputs import Inputs
from draftgate.config.load import load
from draftgate.config.schema import CaptureSettings
from draftgate.errors import ConfigError
from draftgate.measuring.requests import Defaults, to_body
from draftgate.prompts.captured import Audience
from draftgate.prompts.sample import load_sample

RECORDED = Path(__file__).with_name("data") / "captured_v1.jsonl"


def line(route=COMPLETIONS, served="m", adapter=None, keep_unstored=False, **body):
    sample = Sample(route, adapter, "search", 86400, json.dumps(body).encode())
    return to_line(served, sample, lambda _: "hashed", keep_unstored=keep_unstored)


def folder_of(tmp_path, *lines):
    (tmp_path / "traffic.jsonl").write_bytes(b"".join(lines))
    return tmp_path


def test_a_line_is_an_openai_batch_request_with_a_version():
    record = json.loads(line(prompt="naïve\n", max_tokens=5, stream=True, user="u"))
    assert record.pop("custom_id")
    assert record == {
        "draftgate_capture": 2,
        "time": "1970-01-02T00:00:00+00:00",
        "tenant": "search",
        "user": "hashed",
        "served_model": "m",
        "adapter": None,
        "method": "POST",
        "url": COMPLETIONS,
        "body": {"prompt": "naïve\n", "max_tokens": 5},
    }


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_nothing_that_identifies_a_user_or_opens_a_door_is_kept(route):
    fields = ["user", "safety_identifier", "prompt_cache_key", "cache_salt", "request_id"]
    fields += ["session_id", "api_key", "prediction", "a_field_of_next_year"]
    turns = [{"role": "user", "name": "SECRET", "content": "hello"}]
    kept = line(
        route,
        **dict.fromkeys(fields, "SECRET"),
        **dict.fromkeys(["messages", "input"], turns),
        metadata={"user_id": "SECRET"},
        prompt={"id": "p", "variables": {"customer": "SECRET"}},
        tools=[{"type": "mcp", "headers": {"Key": "SECRET"}, "authorization": "SECRET"}],
        system=[{"type": "text", "text": "x-anthropic-billing-header: SECRET"}],
    )
    assert b"hello" in kept and b"SECRET" not in kept


def test_a_url_loses_its_login_and_a_users_words_do_not():
    closed, opened = "HTTPS://me:p@ss@shop.example/a@b.png", "HTTPS://shop.example/a@b.png"

    def turns(url):
        parts = [{"image_url": {"url": url}}, {"image_url": url}, {"source": {"url": url}}]
        return [{"role": "user", "content": [*parts, {"text": closed}]}]

    assert json.loads(line(CHAT, messages=turns(closed)))["body"] == {"messages": turns(opened)}


@pytest.mark.parametrize("query", ["X-Amz-Signature=SECRET&a=1", "sv=1&sig=SECRET", "token=SECRET"])
def test_a_signed_query_is_kept_nowhere_and_a_plain_one_stays_in_text(query):
    def turns(tail):
        link, plain = f"https://files.example/a.png{tail}", "https://shop.example/?page=2"
        parts = [{"image_url": {"url": link}}, {"text": f'See "{link}" and\n{plain}.'}]
        return [{"role": "user", "content": parts}]

    assert json.loads(line(CHAT, messages=turns(f"?{query}")))["body"] == {"messages": turns("")}


@pytest.mark.parametrize("store", [False, "false", 0, "no"])
def test_a_request_that_asks_not_to_be_stored_is_not(store):
    with pytest.raises(Unstored):
        line(prompt="a", store=store)
    assert line(prompt="a", store=store, keep_unstored=True)
    assert line(prompt="a", store=True) and line(prompt="a", store=None)


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=120), st.integers(1, 3))
def test_files_stay_within_the_cap_and_keep_the_newest(tmp_path_factory, sizes, replicas):
    folder, cap = tmp_path_factory.mktemp("files"), 2**16
    writers = [CaptureFiles(folder, "org/m", cap) for _ in range(replicas)]
    for number, size in enumerate(sizes):
        writers[number % replicas].append(newest := b"%d %s\n" % (number, b"x" * size))
    stored = b"".join(file.read_bytes() for file in folder.iterdir())
    assert len(stored) <= cap + (replicas - 1) * cap // 16
    assert len(stored) >= min(sum(sizes), cap * 3 // 4) and newest in stored
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}


def test_only_the_models_own_files_are_deleted(tmp_path):
    CaptureFiles(tmp_path, "org_m", 2**16).append(b"another model's\n")
    ours = CaptureFiles(tmp_path, "org/m", 2**16)
    ours.append(b"the oldest\n")
    [oldest] = (file for file in tmp_path.iterdir() if b"oldest" in file.read_bytes())
    for name in ("notes.jsonl", f"{oldest.name}.bak", f"copy-{oldest.name}"):
        (tmp_path / name).write_bytes(b"x" * 2**17)
    others = set(tmp_path.iterdir()) - {oldest}
    for _ in range(100):
        ours.append(b"x" * 2000 + b"\n")
    assert others <= set(tmp_path.iterdir()) and not oldest.exists()


def test_a_write_that_runs_out_of_room_leaves_no_piece_of_its_line(tmp_path):
    files = CaptureFiles(tmp_path, "m", 2**20)
    files.append(b"first\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            files.append(b"far too long\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    files.append(b"third\n")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"first\nthird\n"]


def test_on_a_hung_disk_samples_are_dropped_and_counted_and_nothing_waits(tmp_path, monkeypatch):
    hung = threading.Event()
    monkeypatch.setattr(CaptureFiles, "append", lambda *_: hung.wait())
    recorder = Recorder("m", CaptureSettings(dir=str(tmp_path)))
    recorder.start()
    body = json.dumps({"prompt": "x" * (2**20 - 14)}).encode()
    for _ in range(40):
        recorder.offer(COMPLETIONS, None, "", body)
    recorder.offer(COMPLETIONS, None, "", body * 3)
    assert recorder.dropped == {"slow_disk": 8, "disk_error": 0, "too_large": 1, "unreadable": 0}
    hung.set()
    recorder.stop(30)
    assert recorder.captured == 32


def test_a_body_that_cannot_be_read_does_not_end_capture(tmp_path):
    recorder = Recorder("m", CaptureSettings(dir=str(tmp_path)))
    recorder.start()
    for body in (b"[]", b'{"prompt": "a"}'):
        recorder.offer(COMPLETIONS, None, "", body)
    recorder.stop(30)
    assert (recorder.dropped["unreadable"], recorder.captured) == (1, 1)


@pytest.mark.parametrize("word", ["none", "None", "off", '"off"', "no", "false", "'FALSE'"])
def test_a_word_for_off_is_no_path(tmp_path, word):
    (file := tmp_path / "c.yaml").write_text(
        f"server: {{log_dir: {word}, uds: {word}, ssl_certfile: {word}}}\nmodels:\n"
        f"  a: {{model: a/b, capture: {word}, drafter: {word}}}\n"
        f"  b: {{model: a/b, capture: {{dir: {word}, share: 0.5}}}}\n"
    )
    config = load([], {}, file).config
    assert (config.server.log_dir, config.server.uds, config.server.ssl_certfile) == (
        "off",
        None,
        None,
    )
    assert [(m.capture, m.drafter) for m in config.models.values()] == [(None, "none")] * 2
    flags = ["a/b", "--capture-dir", word.strip("'\""), "--spec-model", word.strip("'\"")]
    assert load(flags, {}).config.models["a/b"].capture is None
    assert load(["a/b", "--capture-dir", "./none"], {}).config.models["a/b"].capture.dir == "./none"


def test_only_refuses_the_traffic_of_another_model(tmp_path):
    folder_of(tmp_path, line(served="chat", prompt="hi"))
    (file := tmp_path / "c.yaml").write_text(f"models: {{chat: {tmp_path}, code: {tmp_path}}}")
    args = argparse.Namespace(prompts=tmp_path, encoding=None)
    with pytest.raises(ConfigError, match="only those of chat"):
        Inputs(args, load([], {}, file, "code")).read()


def test_about_the_share_is_kept(tmp_path):
    random.seed(0)
    recorder = Recorder("m", CaptureSettings(dir=str(tmp_path), share=0.25))
    recorder.start()
    for _ in range(1000):
        recorder.offer(COMPLETIONS, None, "", b'{"prompt": "a"}')
    recorder.stop(30)
    assert 200 < recorder.captured == load_sample(tmp_path).total < 300


def test_capture_is_off_unless_asked_for_and_flags_lie_over_the_file(tmp_path):
    assert load(["m"], {}).config.models["m"].capture is None
    (file := tmp_path / "c.yaml").write_text("models: {a: {model: a, capture: here}, b: b}")
    a, b = load(["--capture-share", "0.5"], {}, file).config.models.values()
    assert (a.capture, b.capture) == (CaptureSettings(dir="here", share=0.5), None)
    models = load(["--capture-dir", "2026"], {}, file).config.models.values()
    assert [model.capture.dir for model in models] == ["2026", "2026"]
    with pytest.raises(ConfigError, match="Add --capture-dir"):
        load(["m", "--capture-share", "0.5"], {})


def test_a_size_may_have_a_unit_and_a_bare_yes_is_told_to_name_a_folder(tmp_path):
    flags = ["m", "--capture-dir", "here", "--capture-max-bytes"]
    for written, size in [("10GB", 10**10), ("2 gib", 2**31), ("70000", 70_000)]:
        assert load([*flags, written], {}).config.models["m"].capture.max_bytes == size
    with pytest.raises(ConfigError, match="such as 500MB"):
        load([*flags, "lots"], {})
    (file := tmp_path / "c.yaml").write_text("models: {a: {model: a, capture: true}}")
    with pytest.raises(ConfigError, match="`capture: traffic`"):
        load([], {}, file)


def test_the_first_format_replays_with_its_own_settings():
    sample = load_sample(RECORDED, Audience(("m",), ("sql",)))
    bodies = [to_body(prompt, Defaults(), True) for prompt in sample.prompts]
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    assert sorted(bodies, key=lambda body: body.get("prompt", "")) == [
        {"messages": turns, "temperature": 0.7, "max_tokens": 40, "model": "sql", **going_on},
        {"prompt": "one", "temperature": None, "max_tokens": 16},
        {"prompt": "two", "temperature": None, "max_tokens": 16},
    ]


def test_a_record_that_cannot_be_used_is_skipped_and_counted(tmp_path):
    good = line(prompt="good")
    lines = [good, line(prompt=[1, 2]), line(prompt="a", adapter="gone"), b"[]\n", b"\r\n"]
    lines += [good.replace(b'capture":2', b'capture":3'), line(CHAT, messages="x"), good[:-9]]
    sample = load_sample(folder_of(tmp_path, b"\xef\xbb\xbf", *lines))
    assert ([prompt.content for prompt in sample.prompts], sample.total) == (["good"], 1)
    for words in ("Skipped 6 ", "2 cut off", "1 with token ids", "1 for a LoRA", "1 in a newer"):
        assert words in sample.notes[0]


@given(st.integers(0, 700))
def test_a_cut_at_any_byte_loses_that_line_only(tmp_path, cut):
    lines = [line(prompt=f"é {number}") for number in range(4)]
    data = lines[0] + b"".join(lines[1:])[:cut]
    whole = (data + b"\n").count(b"}}\n")
    assert load_sample(folder_of(tmp_path, data)).total == whole


def test_a_model_gets_its_own_traffic_or_the_only_one_there(tmp_path):
    def read(*names):
        return load_sample(tmp_path, Audience(names))

    folder_of(tmp_path, line(served="a", prompt="for a"))
    assert read("new").notes == ["These requests were captured for another model, a."]
    with pytest.raises(ConfigError, match=r"only those of a\."):
        load_sample(tmp_path, Audience(("picked",), takes_others=False))
    folder_of(tmp_path, line(served="a", prompt="for a"), line(served="b", prompt="for b"))
    assert [prompt.content for prompt in read("b").prompts] == ["for b"]
    with pytest.raises(ConfigError, match="only those of a, b"):
        read("new")


def test_a_draw_covers_the_whole_folder_and_is_the_same_each_time(tmp_path):
    folder_of(tmp_path, *(line(prompt=str(number)) for number in range(1000)))
    first, again = (load_sample(tmp_path, size=100) for _ in range(2))
    assert (first.total, len(first.prompts), first.digest) == (1000, 100, again.digest)
    assert 35 < sum(int(prompt.content) >= 500 for prompt in first.prompts) < 65


def test_an_empty_folder_names_the_flag_that_fills_it(tmp_path):
    with pytest.raises(ConfigError, match="Serve with --capture-dir"):
        load_sample(tmp_path)
