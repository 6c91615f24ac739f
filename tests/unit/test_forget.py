"""Erasing captured traffic: `forget`, and `max_age`."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

from draftgate.capture import users
from draftgate.capture.files import CaptureFiles
from draftgate.capture.recorder import Recorder
from draftgate.capture.records import COMPLETIONS, Sample, to_line
from draftgate.capture.uses import Use, note_use
from draftgate.cli.main import main
from draftgate.config.load import load
from draftgate.config.schema import CaptureSettings
from draftgate.errors import ConfigError
from draftgate.prompts.captured import Audience
from draftgate.prompts.sample import load_sample

FIRST_FORMAT = Path(__file__).with_name("data") / "captured_v1.jsonl"


def line(folder, tenant, prompt, age=0, **body):
    text = json.dumps({"prompt": prompt, **body}).encode()
    sample, key = Sample(COMPLETIONS, None, tenant, time.time() - age, text), users.own_key(folder)
    return to_line("m", sample, lambda user: users.hash_of(user, key), keep_unstored=False)


def prompts(folder):
    lines = (each for file in folder.glob("*.jsonl") for each in file.read_bytes().splitlines())
    return sorted(json.loads(each)["body"]["prompt"] for each in lines)


@pytest.fixture
def folder(tmp_path):
    files = CaptureFiles(tmp_path, "m", 2**20)
    files.append(line(tmp_path, "search", "a", user="u-1"))
    files.append(line(tmp_path, "search", "b", user="u-2"))
    files.append(line(tmp_path, "ads", "c", metadata={"user_id": "u-1"}))
    files.append(line(tmp_path, "", 'd "tenant":"search"'))
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("--user u-1", "bd"),
        ("--tenant Search", "cd"),
        ("--tenant ads --user u-1", "abd"),
        ("--user u-3", "abcd"),
        ("--tenant ads --tenant search", "d"),
    ],
)
def test_it_removes_those_records_and_says_how_many(folder, capsys, flags, left):
    assert not any(b"u-1" in file.read_bytes() for file in folder.iterdir())
    assert main(["forget", str(folder), *flags.split()]) == 0
    assert f"Removed {4 - len(left)} of 4 records" in capsys.readouterr().out
    assert "".join(prompt[0] for prompt in prompts(folder)) == left
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}


def test_an_empty_name_and_a_wrong_folder_are_refused(folder):
    assert main(["forget", str(folder), "--user", "", "--tenant", "ads"]) == 2
    (other := folder / "other").mkdir()
    assert main(["forget", str(other), "--tenant", "ads"]) == 2
    assert len(prompts(folder)) == 4


def test_it_names_the_heads_that_saw_them_and_those_that_continue_one(folder, capsys):
    owners = list(load_sample(folder).owners)
    note_use(folder, Use("/first", None, owners))
    note_use(folder, Use("/second", "/first", []))
    note_use(folder, Use("/other", None, [each for each in owners if each.tenant == "ads"]))
    assert main(["forget", str(folder), "--user", "u-2"]) == 0
    assert capsys.readouterr().out.splitlines()[2:-1] == ["  /first", "  /second"]


def test_the_first_format_is_left_whole_and_opens_beside_the_second(folder, capsys):
    shutil.copy(FIRST_FORMAT, folder)
    assert main(["forget", str(folder), "--tenant", "search"]) == 0
    assert "2 records are from before" in capsys.readouterr().out
    assert (folder / FIRST_FORMAT.name).read_bytes() == FIRST_FORMAT.read_bytes()
    assert load_sample(folder, Audience(("m",), ("sql",))).total == 4


def test_a_lost_key_is_not_taken_for_an_absent_user(folder, capsys):
    (folder / users.KEY_FILE).unlink()
    assert main(["forget", str(folder), "--user", "u-1"]) == 1
    assert "3 records could not be searched" in capsys.readouterr().err


def test_servers_that_write_meanwhile_lose_nothing(tmp_path):
    def write(name):
        files = CaptureFiles(tmp_path, "m", 2**24)
        for number in range(500):
            files.append(line(tmp_path, "gone" if number % 2 else "kept", f"{name}{number}"))

    users.own_key(tmp_path)
    writers = [threading.Thread(target=write, args=(name,)) for name in "ab"]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert main(["forget", str(tmp_path), "--tenant", "gone"]) == 0
    assert main(["forget", str(tmp_path), "--tenant", "gone"]) == 0
    assert prompts(tmp_path) == sorted(f"{name}{n}" for name in "ab" for n in range(0, 500, 2))


def test_max_age_deletes_old_records_of_both_formats_with_no_traffic(tmp_path):
    CaptureFiles(tmp_path, "m", 2**20).append(FIRST_FORMAT.read_bytes())
    os.utime(next(tmp_path.iterdir()), (0, 0))
    CaptureFiles(tmp_path, "other", 2**20).append(line(tmp_path, "", "another's", age=7300))
    files = CaptureFiles(tmp_path, "m", 2**20)
    for age in (7300, 7100):
        files.append(line(tmp_path, "", str(age), age=age))
    recorder = Recorder("m", CaptureSettings(dir=str(tmp_path), max_age="2h"))
    recorder.start()
    recorder.stop(30)
    assert prompts(tmp_path) == ["7100", "another's"]


def test_an_age_takes_a_unit():
    def age(text):
        flags = ["m", "--capture-dir", "here", "--capture-max-age", text]
        return load(flags, {}).config.models["m"].capture.max_age

    assert [age(text) for text in ("90", "1.5h", "30 D", "off")] == [90, 5400, 2_592_000, None]
    for text in ("0", "soon", "1y"):
        with pytest.raises(ConfigError, match="such as 90m"):
            age(text)
