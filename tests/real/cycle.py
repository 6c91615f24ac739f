"""Drives an engine that runs `cycle_site` through traffic that suits its drafter, and some not."""

import contextlib
import json

import pytest

from tests.harness import ROOT, environment
from tests.tiny import greedy_text

TOKENS = 24
# GPUs schedule asynchronously, which the CPU platform turns off.
KEEP_ASYNC = """
import sys
from draftgate.engine.hooks import _AfterImport

def keep_async(module):
    check = module.CpuPlatform.check_and_update_config.__func__

    def check_and_keep(cls, config):
        check(cls, config)
        config.scheduler_config.async_scheduling = True

    module.CpuPlatform.check_and_update_config = classmethod(check_and_keep)

sys.meta_path.insert(0, _AfterImport("vllm.platforms.cpu", keep_async))
"""


class Cycle:
    def __init__(self, folder, before=""):
        self.folder, self.gateway = folder, None
        site = (ROOT / "tests/real/cycle_site.py").read_text()
        (folder / "sitecustomize.py").write_text(before + site)
        path = ":".join(filter(None, [str(folder), environment().get("PYTHONPATH")]))
        self.env = {"PYTHONPATH": path, "CYCLE_FOLDER": str(folder)}

    def read(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    @contextlib.contextmanager
    def switch(self, name):
        """`settles` lets length 0 settle, and `no-mending` leaves cached prompts as they are."""
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def select(self, length):
        response = self.gateway.change(self.gateway.model()["name"], num_speculative_tokens=length)
        assert response.status_code == 200, response.text

    def watch(self, work):
        """The steps that some work takes, and how often the drafter ran in each worker."""
        steps, runs = len(self.read("steps")), len(self.read("drafter"))
        work()
        return self.read("steps")[steps:], self.read("drafter")[runs:]

    def suited(self, prompt="hello", tokens=TOKENS):
        assert self.gateway.text(prompt, tokens) == greedy_text(prompt, tokens)

    def unsuited(self, prompt="hello"):
        """Every drafter proposes letters, and this answer may have none."""
        assert self.gateway.text(prompt, TOKENS, allowed_token_ids=[ord("1")]) == "1" * TOKENS

    def assert_skipped_steps_sample_alike(self):
        """Penalties, top-k and logprobs are as with drafts."""
        fields = {"temperature": 0.8, "top_k": 5, "presence_penalty": 1.5, "logprobs": 2}
        answers = []

        def answer():
            answers.append(self.gateway.complete("hello", 30, **fields)["choices"][0])

        self.select(1)
        answer()
        self.select(0)
        self.until(off, lambda: self.suited(tokens=8))
        assert off(self.watch(answer)[0])
        assert [answer["text"] for answer in answers] == [greedy_text("hello", 30)] * 2
        drafted, plain = (
            [min(top.values()) for top in answer["logprobs"]["top_logprobs"]] for answer in answers
        )
        assert plain == pytest.approx(drafted, abs=1e-3)

    def until(self, condition, work, most=40):
        """Repeats some work until the condition holds of its steps. Returns what `watch` does."""
        for _ in range(most):
            steps, runs = self.watch(work)
            if condition(steps):
                return steps, runs
        raise AssertionError(f"not so after {most} requests: {steps}")

    def drafting(self, steps):
        return self.gateway.model()["current_length"] > 0 and not any(map(skipped, steps))


def skipped(step):
    return step["order"] == "skip"


def off(steps):
    return all(map(skipped, steps))
