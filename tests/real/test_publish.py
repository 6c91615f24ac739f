"""`train --publish` and a server that share only a folder, on real vLLM."""

import json
import re
import signal
import subprocess
import sys
import time

import pytest
import yaml

from draftgate.capture.records import COMPLETIONS, Sample, to_line
from tests.harness import environment, serve, wait_for
from tests.real.revisions import traffic, updates, verdict
from tests.real.training import MODEL, PROMPTS

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

WORDS = "-m draftgate train --prompts traffic --publish revisions --config"


def test_the_first_round_makes_a_head_and_the_next_one_wins_on_live_traffic(tmp_path):
    # The first round's answers hold only a few letters, and it is far too short.
    (tmp_path / "traffic").mkdir()
    bodies = (json.dumps({"prompt": f"private {n} a", "max_tokens": 4}).encode() for n in range(60))
    lines = (
        to_line("m", Sample(COMPLETIONS, None, "", time.time() - 9, body), str, keep_unstored=False)
        for body in bodies
    )
    (tmp_path / "traffic/old.jsonl").write_bytes(b"".join(lines))
    model = MODEL | {"capture": str(tmp_path / "traffic")}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"models": {"m": model}}))
    settings = {"cwd": tmp_path, "env": environment(), "text": True, "stderr": subprocess.PIPE}
    done = subprocess.run(
        [sys.executable, *WORDS.split(), "mine.yaml", "--passes", "1"], **settings
    )
    assert done.returncode == 0 and "makes a new head" in done.stderr, done.stderr
    folder = tmp_path / "revisions"
    config = yaml.safe_load((folder / "draftgate.yaml").read_text())
    [first] = folder.glob("2*")
    assert config["models"]["m"]["drafters"]["trained"] == {
        "model": str(first),
        "updates": str(folder),
    }

    command = [
        sys.executable,
        *WORDS.split(),
        "revisions/draftgate.yaml",
        "--passes",
        "25",
        "--every",
        "1d",
    ]
    with serve(config, "--spec-tokens", 3) as gateway:
        gateway.complete(PROMPTS, 30)
        wait_for(lambda: gateway.model()["capture"]["captured"])
        with subprocess.Popen(command, **settings) as trainer:
            said = ""
            while "The next round" not in said:
                said += (line := trainer.stderr.readline())
                assert line, said
            trainer.send_signal(signal.SIGINT)
        assert "80 new prompts and 27 older ones" in said and f"continued from {first}" in said, (
            said
        )
        [second] = wait_for(lambda: updates(gateway)["revisions"])
        with traffic(gateway):
            found = verdict(gateway, second)
        assert found["result"] == "kept" and found["new_accepted"] > 2 > found["old_accepted"]
        assert not any(gateway.model()["restarts"].values())
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert [file.name for file in files if re.search(rb"private \d", file.read_bytes())] == []
