"""The README's quick start, run as it is written but on a free port."""

import contextlib
import json
import subprocess

import psutil
import pytest

from benchmarks.common import MODEL
from tests.harness import COLD, serve, wait_for
from tests.harness.manual import README, examples
from tests.harness.published import download

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def test_the_quick_start_answers_and_shows_what_the_drafter_did():
    start, asking, *_ = examples(README, "sh")
    command = ("sh", "-c", f'exec {start.strip()} ARGS="$*"', "sh")
    download(MODEL)  # Some mirrors of the hub cannot give vLLM a whole repository.
    with serve(command=command, env=COLD | {"HF_HUB_OFFLINE": "1"}) as gateway:
        try:
            wait_for(lambda: "\nReady." in gateway.log)
            script = asking.replace("http://127.0.0.1:8000", gateway.url)
            printed = subprocess.check_output(["sh", "-ec", script], text=True, timeout=600)
        finally:
            for process in gateway.descendants():  # Killing make would leave its child.
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    answer, *lines = printed.splitlines()
    assert "def summarize(orders)" in json.loads(answer)["choices"][0]["message"]["content"]
    figures = {line.partition("{")[0]: float(line.split()[-1]) for line in lines}
    assert 0 < figures["draftgate_acceptance_rate"] <= 1 < figures["draftgate_mean_accepted_length"]
    assert figures["draftgate_output_tokens_per_second"] > 0
