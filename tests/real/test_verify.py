"""The `draftgate verify` command on real engines. `test_drafters` verifies each method."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.harness import environment
from tests.real.verifying import MAX_TOKENS, PROMPTS, assert_passed_while_drafting
from tests.tiny import CHAT_PROMPT_END, FIVE, greedy_text
from tests.tiny.oracle import HOLES

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def verify(vllm, folder, model, *flags):
    (folder / "config.yaml").write_text(yaml.safe_dump({"models": {"tiny": model}}))
    (folder / "prompts.txt").write_text(PROMPTS)
    words = "-m draftgate verify --config config.yaml --prompts prompts.txt --concurrency 2"
    command = [sys.executable, *words.split(), "--max-tokens", str(MAX_TOKENS), *flags]
    return subprocess.run(
        command, cwd=folder, env=environment(vllm), capture_output=True, text=True
    )


def test_a_drafter_that_keeps_the_output_passes(tmp_path, vllm):
    done = verify(vllm, tmp_path, FIVE["mtp"].model(candidate_lengths=[0, 3]), "--json", "--raw")
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    assert found["drafter"] == "mtp"
    assert_passed_while_drafting(found)


@pytest.mark.latest_only
def test_a_verifier_that_accepts_wrong_tokens_fails_at_the_first_of_them(tmp_path, vllm):
    lossy = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [1.0, 1.0]}
    done = verify(vllm, tmp_path, FIVE["eagle3"].model(num_speculative_tokens=2, **lossy))
    assert done.returncode == 1, done.stdout + done.stderr
    assert "FAILED" in done.stdout
    # The prefill gives token 0. Each step then gives two drafted tokens and one of the target's.
    truth = greedy_text(CHAT_PROMPT_END, MAX_TOKENS)
    wrong = next(i for i, letter in enumerate(truth) if i % 3 and letter in HOLES["eagle3"])
    assert f'output token {wrong}, after "{truth[:wrong]}": "{truth[wrong]}" with no' in done.stdout
