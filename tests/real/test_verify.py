"""`draftgate verify` on real engines: five that keep the output, and one that does not."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.harness import environment
from tests.tiny import CHAT_PROMPT_END, FIVE, greedy_text
from tests.tiny.oracle import HOLES

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SCENARIOS = ["alone", "concurrent", "warm prefix cache", "stop strings", "JSON schema"]
MAX_TOKENS = 16


def verify(folder, model, *flags):
    (folder / "config.yaml").write_text(yaml.safe_dump({"models": {"tiny": model}}))
    (folder / "prompts.txt").write_text("one a\ntwo n\n")
    words = "-m draftgate verify --config config.yaml --prompts prompts.txt --concurrency 2"
    command = [sys.executable, *words.split(), "--max-tokens", str(MAX_TOKENS), *flags]
    return subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)


@pytest.mark.parametrize("method", FIVE)
def test_each_method_passes_every_scenario_while_it_drafts(tmp_path, method):
    # Completions and chat report logprobs differently, so the methods share them out.
    raw = ["--raw"] * (method in ("mtp", "dspark"))
    done = verify(tmp_path, FIVE[method].model(candidate_lengths=[0, 3]), "--json", *raw)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    assert (found["passed"], found["drafter"], found["length"]) == (True, method, 3)
    assert [scenario["name"] for scenario in found["scenarios"]] == SCENARIOS
    for scenario in found["scenarios"]:
        # A note would say that nothing was drafted, or that the cache was never hit.
        assert (scenario["differences"], scenario["note"]) == ([], None)
    alone, concurrent, _, stopped, _ = (s["tokens_compared"] for s in found["scenarios"])
    assert 0 < stopped <= alone == concurrent == 2 * MAX_TOKENS


@pytest.mark.latest_only
def test_a_verifier_that_accepts_wrong_tokens_fails_at_the_first_of_them(tmp_path):
    lossy = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [1.0, 1.0]}
    done = verify(tmp_path, FIVE["eagle3"].model(num_speculative_tokens=2, **lossy))
    assert done.returncode == 1, done.stdout + done.stderr
    assert "FAILED" in done.stdout
    # The prefill gives token 0. Each step then gives two drafted tokens and one of the target's.
    truth = greedy_text(CHAT_PROMPT_END, MAX_TOKENS)
    wrong = next(i for i, letter in enumerate(truth) if i % 3 and letter in HOLES["eagle3"])
    assert f'output token {wrong}, after "{truth[:wrong]}": "{truth[wrong]}" with no' in done.stdout
