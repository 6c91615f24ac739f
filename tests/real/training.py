"""Runs `draftgate train` on a tiny target."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import torch
import yaml

from draftgate.config.vllm.versions import OLDEST
from draftgate.training.workspace import Record
from draftgate.tuning.results import read_results
from tests.harness import environment, wait_for
from tests.tiny import ALPHABET, FIVE, checkpoint, greedy_text
from tests.tiny.weights import embedding

PROMPTS = [f"private {n} {ALPHABET[n % len(ALPHABET)]}" for n in range(80)]
TOKENS = 30
BRIEF = f"--lengths 3 --concurrency 2 --repeats 2 --seconds 0.1 --max-tokens {TOKENS} --raw"
MODEL = {key: value for key, value in FIVE["eagle3"].model().items() if key != "drafter"}


class Training:
    def __init__(self, folder, model, *flags, vllm=OLDEST):
        self.out = folder / "out"
        other = {"model": str(checkpoint("soft_target")), "aliases": ["kept"]}
        (folder / "mine.yaml").write_text(yaml.safe_dump({"models": {"m": model, "other": other}}))
        (folder / "prompts.txt").write_text("\n".join(PROMPTS))
        words = "-m draftgate train --config mine.yaml --only m --prompts prompts.txt --out out"
        self._command = [sys.executable, *words.split(), *BRIEF.split(), *map(str, flags)]
        self._settings = {"cwd": folder, "env": environment(vllm), "text": True}

    def interrupt(self, when):
        with subprocess.Popen(self._command, stderr=subprocess.PIPE, **self._settings) as process:
            wait_for(lambda: process.poll() is not None or when(), timeout=400)
            process.send_signal(signal.SIGINT)
            said = process.stderr.read()
        assert process.returncode == 130, said
        return said

    def run(self):
        return subprocess.run(self._command, capture_output=True, **self._settings)

    def finish(self):
        done = self.run()
        assert done.returncode == 0, done.stdout + done.stderr
        record = Record.model_validate_json((self.out / "training.json").read_text())
        results = read_results(self.out / "results.json")
        [served] = (r for r in results.summary if (r.drafter, r.length) == ("trained", 3))
        found = {"record": record, "curve": record.learning.curve, "results": results}
        return SimpleNamespace(out=self.out, done=done, served=served, **found)


def assert_states_are_their_tokens(samples, more_than):
    # The target's layers change nothing, so every one gives the token's embedding.
    table = torch.tensor(embedding()).bfloat16()
    assert len(samples) > more_than
    for sample in samples:
        tokens, mask = sample["token_ids"], sample["loss_mask"]
        assert torch.equal(sample["hidden_states"], table[tokens][:, None].expand(-1, 4, -1))
        prompt, answer = (bytes(tokens[part].tolist()).decode() for part in (~mask, mask))
        assert prompt in PROMPTS and answer == greedy_text(prompt, len(answer))
