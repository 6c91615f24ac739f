"""Drives an engine that runs `cycle_site` through traffic that suits its drafter, and some not."""

import contextlib
import json

import pytest

from tests.harness import ROOT, site
from tests.harness.mode import AS_ON_A_GPU, ON_A_GPU
from tests.tiny import greedy_text

TOKENS = 24
# Length 0 with the drafter on is slower than a draft that is accepted half the time.
STEP, DRAFT_TOKEN, PROMPT_TOKEN, DRAFTER = SECONDS = 0.4, 0.06, 0.0002, 0.15
# GPUs schedule asynchronously, which the CPU platform turns off.
KEEP_ASYNC = """
import sys
from draftgate.engine.patches.hooks import AfterImport

def keep_async(module):
    check = module.CpuPlatform.check_and_update_config.__func__

    def check_and_keep(cls, config):
        check(cls, config)
        config.scheduler_config.async_scheduling = True

    module.CpuPlatform.check_and_update_config = classmethod(check_and_keep)

if "vllm.platforms.cpu" in sys.modules:
    keep_async(sys.modules["vllm.platforms.cpu"])
else:
    sys.meta_path.insert(0, AfterImport("vllm.platforms.cpu", keep_async))
"""
# vLLM's workers spin for a second after each message, on cores that the tests need.
NO_SPINNING = """
import sys
from draftgate.engine.patches.hooks import AfterImport

def never_spin(module):
    module.SpinCondition.__init__.__defaults__ = (0,)

NAME = "vllm.distributed.device_communicators.shm_broadcast"
if NAME in sys.modules:
    never_spin(sys.modules[NAME])
else:
    sys.meta_path.insert(0, AfterImport(NAME, never_spin))
"""
FORKED_WORKERS = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


class Cycle:
    def __init__(self, folder, before=""):
        self.folder, self.gateway = folder, None
        before = before or KEEP_ASYNC * (AS_ON_A_GPU and not ON_A_GPU)
        code = before + (ROOT / "tests/real/cycle_site.py").read_text()
        self.env = site(folder, code) | {
            "CYCLE_FOLDER": str(folder),
            "CYCLE_SECONDS": json.dumps(SECONDS),
        }

    def read(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    @contextlib.contextmanager
    def switch(self, name):
        """`settles` lets length 0 settle, and `no-mending` leaves cached prompts as they are.

        `no-lookup` lets the drafter draft alone, since these models repeat themselves.
        """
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
        assert plain == pytest.approx(drafted, abs=0.5 if AS_ON_A_GPU else 1e-3)

    def until(self, condition, work, most=40):
        """Repeats some work until the condition holds of its steps. Returns what `watch` does."""
        for _ in range(most):
            steps, runs = self.watch(work)
            if condition(steps):
                return steps, runs
        raise AssertionError(f"not so after {most} requests: {steps}")

    def drafting(self, steps):
        return self.gateway.model()["current_length"] > 0 and not any(map(skipped, steps))


def step_seconds(length):
    """At length 0, with the drafter skipped."""
    return STEP + length * DRAFT_TOKEN + DRAFTER * bool(length)


def skipped(step):
    return step["action"] == "skip"


def off(steps):
    return all(map(skipped, steps))
