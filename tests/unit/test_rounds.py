"""The rounds of `train --publish`. A stand-in takes the place of the engine and the trainer."""

import fcntl
import json
import shutil
import time
from types import SimpleNamespace

import pytest
import yaml

from draftgate.capture.records import COMPLETIONS, Sample, to_line
from draftgate.capture.uses import heads_trained_on
from draftgate.cli.main import main
from draftgate.drafters.revisions.folder import RevisionFolder
from draftgate.errors import DraftgateError
from draftgate.messages.training import Learning, Validation
from draftgate.training import rounds
from draftgate.training.pipeline import Pipeline
from tests.tiny import checkpoint

HEAD = str(checkpoint("eagle3"))


@pytest.fixture
def loop(tmp_path, monkeypatch, capsys):
    folder, traffic, learned, faults = tmp_path / "revisions", tmp_path / "traffic", [], []

    def learn(pipeline):
        record, workspace = pipeline._record, pipeline._workspace
        prompts = workspace.prompts()
        assert workspace.path.stat().st_mode & 0o777 == 0o700
        if faults:
            raise faults.pop(0)
        learned.append(
            (record.start, {prompt.content for prompt in prompts.training + prompts.aside})
        )
        point = Validation(step=1, seconds=1, loss=1, accepted_length=2, positions=[1])
        record.learning = Learning(step=1, curve=[point])
        shutil.copytree(HEAD, workspace.drafter)

    def capture(word, count, age, tenant=""):
        traffic.mkdir(exist_ok=True)
        bodies = (json.dumps({"prompt": f"{word} {n}"}).encode() for n in range(count))
        samples = (Sample(COMPLETIONS, None, tenant, time.time() - age, body) for body in bodies)
        lines = (to_line("m", sample, str, keep_unstored=False) for sample in samples)
        (traffic / f"{word}.jsonl").write_bytes(b"".join(lines))

    def run(*flags, **drafter):
        model = {
            "model": str(checkpoint("target")),
            "capture": {"dir": str(traffic), "max_age": "1h"},
        }
        model |= {"drafter": drafter} if drafter else {}
        (file := tmp_path / "config.yaml").write_text(yaml.safe_dump({"models": {"m": model}}))
        words = ["train", "--config", file, "--prompts", traffic, "--publish", folder, *flags]
        return main(list(map(str, words))), capsys.readouterr().err

    monkeypatch.setattr(Pipeline, "answer", lambda *_: None)
    monkeypatch.setattr(Pipeline, "learn", learn)
    parts = {"traffic": traffic, "learned": learned, "faults": faults}
    return SimpleNamespace(folder=RevisionFolder(folder), capture=capture, run=run, **parts)


def words_in(prompts):
    return [sum(prompt.startswith(word) for prompt in prompts) for word in ("old", "new")]


def test_a_round_takes_the_new_traffic_and_a_quarter_of_older_and_continues_what_serves(
    loop, monkeypatch
):
    head = {"model": HEAD, "updates": str(loop.folder.path)}
    loop.capture("old", 200, 600)
    assert loop.run(**head)[0] == 0
    [first] = loop.folder.names()

    def win_its_trial(*_):
        with loop.folder.changing() as state:
            state.serving = first

    monkeypatch.setattr(Pipeline, "answer", win_its_trial)
    loop.capture("new", 90, 300)
    assert loop.run(**head)[0] == 0
    assert [(start, words_in(prompts)) for start, prompts in loop.learned] == [
        (HEAD, [200, 0]),
        (str(loop.folder.path / first), [30, 90]),
    ]
    assert len(loop.folder.names()) == 2 and not (loop.folder.path / "draftgate.yaml").exists()


def test_a_round_with_too_little_is_skipped_and_its_traffic_waits_for_the_next(loop):
    status, said = loop.run()
    assert status == 0 and "skipped: no server has captured anything" in said
    loop.capture("old", 49, 600)
    status, said = loop.run()
    assert status == 0 and "skipped: 49 different prompts are new" in said
    loop.capture("new", 30, 300)
    loop.run()
    assert words_in(loop.learned[0][1]) == [49, 30] and "holds no new requests" in loop.run()[1]


def test_forgotten_and_expired_records_are_in_no_later_round(loop):
    loop.capture("old", 60, 600, "ads")
    loop.run()
    assert heads_trained_on(loop.traffic, lambda owner: owner.tenant == "ads") == [
        str(loop.folder.path)
    ]
    assert main(["forget", str(loop.traffic), "--tenant", "ads"]) == 0
    loop.capture("older", 60, 4000)
    loop.capture("new", 60, 300)
    loop.run()
    assert words_in(loop.learned[1][1]) == [0, 60]


def test_the_config_gives_updates_to_the_head_that_was_selected(loop):
    loop.capture("old", 60, 600)
    assert "To serve the head" in loop.run(model=HEAD, num_speculative_tokens=2)[1]
    model = yaml.safe_load((loop.folder.path / "draftgate.yaml").read_text())["models"]["m"]
    wanted = {"model": HEAD, "num_speculative_tokens": 2, "updates": str(loop.folder.path)}
    assert model["drafters"][model["drafter"]] == wanted and loop.learned[0][0] == HEAD


def test_a_failed_round_is_logged_and_the_next_takes_its_traffic(loop, monkeypatch):
    def sleep(_):
        if loop.learned:
            raise KeyboardInterrupt

    monkeypatch.setattr(rounds.time, "sleep", sleep)
    loop.capture("old", 60, 600)
    loop.faults += [DraftgateError("no GPU is free"), KeyError("a bug")]
    status, said = loop.run("--every", "6h")
    assert status == 130 and "will run: no GPU is free" in said and "a bug" in said
    assert words_in(loop.learned[0][1]) == [60, 0] and len(loop.folder.names()) == 1


def test_what_a_killed_round_left_is_private_and_gone_after_the_next(loop, monkeypatch):
    def files_with_text():
        files = (file for file in loop.folder.path.rglob("*") if file.is_file())
        return [file for file in files if b"old 1" in file.read_bytes()]

    loop.capture("old", 60, 600)
    with monkeypatch.context() as killed:
        killed.setattr("draftgate.drafters.revisions.folder.next_name", lambda *_: 1 / 0)
        killed.setattr(shutil, "rmtree", lambda *_, **__: None)
        with pytest.raises(ZeroDivisionError):
            loop.run()
    assert loop.folder.names() == []
    assert {file.relative_to(loop.folder.path).parts[0] for file in files_with_text()} == {
        ".trainer"
    }
    loop.run()
    assert len(loop.folder.names()) == 1 and files_with_text() == []


def test_a_folder_that_holds_no_head_is_neither_continued_nor_served(loop):
    (loop.folder.path / "logs").mkdir(parents=True)
    loop.run()
    assert not (loop.folder.path / "draftgate.yaml").exists()
    loop.capture("old", 60, 600)
    assert loop.run()[0] == 0 and loop.learned[0][0] is None


def test_a_mistake_in_the_command_ends_the_rounds_at_once(loop):
    assert "Check --prompts" in loop.run("--every", "6h", "--prompts", "no-such-folder")[1]
    shutil.rmtree(loop.folder.path)
    loop.folder.path.touch()
    assert loop.run("--every", "6h")[0] == 2


def test_a_second_trainer_skips_its_round(loop):
    loop.capture("old", 60, 600)
    loop.folder.path.mkdir()
    with (loop.folder.path / ".trainer.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        status, said = loop.run()
    assert status == 0 and "another trainer is at work" in said and not loop.learned


def test_the_disk_stays_level_over_rounds(loop):
    counts = []
    for number in range(10):
        loop.capture("new", 60, 900 - 10 * number)
        loop.run()
        notes = sum(file.stat().st_size for file in loop.traffic.glob(".draftgate-trained/*"))
        counts.append((len(list(loop.folder.path.rglob("*"))), notes))
    assert counts[6] == counts[9] and len(loop.learned) == 10


@pytest.mark.parametrize(
    ("flags", "words"),
    [((), "give --out DIR"), (("--out", "o", "--every", "1h"), "Add --publish")],
)
def test_a_command_that_would_write_nowhere_is_refused(capsys, flags, words):
    assert main(["train", "org/model", "--prompts", "p", *flags]) == 2
    assert words in capsys.readouterr().err
