"""Real engines on which `auto` cannot apply, fails, or has nothing to gain."""

import pytest

from tests.harness import serve, site, wait_for
from tests.real.cycle import Cycle, skipped
from tests.tiny import FIVE, checkpoint, expected_counts, greedy_text

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

BREAK = """
import os
from {module} import {owner} as owner

working = owner.{method}

def failing(*args):
    if os.path.exists({switch!r}):
        raise ZeroDivisionError("planted")
    return working(*args)

owner.{method} = failing
"""

# As in a vLLM whose model runner has changed.
MOVED = """
from draftgate.engine.patches import drafter_switch

drafter_switch._require = lambda function, *_: function.renamed
"""


def warnings(gateway):
    return " ".join(gateway.model()["warnings"])


def assert_serves_at(gateway, length):
    before = gateway.metrics().get("draftgate_draft_tokens_total")
    assert gateway.text("abc", 30) == greedy_text("abc", 30)
    drafted = gateway.metrics().get("draftgate_draft_tokens_total") - before
    assert drafted == sum(expected_counts("eagle3", "abc", 30, length).drafted)
    assert gateway.model()["num_speculative_tokens"] == length
    assert gateway.metrics().get("draftgate_proposal_gain_ratio") is None


def test_with_the_users_own_scheduler_it_serves_at_the_default_length_and_says_why():
    model = FIVE["eagle3"].model()
    model["engine"]["scheduler_cls"] = "vllm.v1.core.sched.scheduler.Scheduler"
    with serve({"models": {"tiny": model}}) as gateway:
        assert_serves_at(gateway, 3)
        assert "`auto` does not apply: `scheduler_cls` is set" in warnings(gateway)
        assert "`auto` does not apply" in gateway.log
        assert gateway.change("tiny", num_speculative_tokens=1).status_code == 409


@pytest.mark.parametrize(
    ("module", "owner", "method"),
    [
        ("draftgate.speculation.controller", "Controller", "choose"),
        ("draftgate.engine.length.steering", "Steering", "decoding"),
    ],
)
def test_after_a_fault_in_our_code_the_engine_carries_on_and_says_so(
    tmp_path, module, owner, method
):
    switch = tmp_path / "fail"
    code = BREAK.format(module=module, owner=owner, method=method, switch=str(switch))
    with serve({"models": {"tiny": FIVE["eagle3"].model()}}, env=site(tmp_path, code)) as gateway:
        assert gateway.model()["num_speculative_tokens"] == "auto"
        core = gateway.engine_core().pid
        switch.touch()
        assert gateway.text("mno", 60) == greedy_text("mno", 60)
        steps = gateway.metrics().get("draftgate_decode_steps_total")
        assert_serves_at(gateway, 3)
        assert gateway.metrics().get("draftgate_decode_steps_total") > steps
        assert "ZeroDivisionError: planted" in warnings(gateway)
        refusal = gateway.change("tiny", num_speculative_tokens="auto")
        assert refusal.status_code == 409
        assert "planted" in refusal.text
        assert gateway.engine_core().pid == core


def test_a_drafter_that_only_costs_and_cannot_be_skipped_is_turned_off_with_advice(tmp_path):
    # This drafter is as large as its target, and seldom right.
    drafter = {"method": "draft_model", "model": str(checkpoint("soft_target"))}
    model = FIVE["eagle3"].model() | {"drafter": drafter | {"candidate_lengths": [0, 5]}}
    model["drafter"]["lookup"] = False
    cycle = Cycle(tmp_path, MOVED)
    with cycle.switch("settles"), serve({"models": {"tiny": model}}, env=cycle.env) as gateway:
        assert "the drafter runs even at length 0" in warnings(gateway)
        assert gateway.model()["patches"]["drafter_switch_v1"] == "failed"
        assert "the patch drafter_switch_v1 failed: there is no `renamed`" in warnings(gateway)
        wait_for(lambda: "Without it, the drafter runs at length 0" in gateway.log)
        assert "Select the drafter `none`" not in warnings(gateway)
        assert gateway.text("abc", 400) == greedy_text("abc", 400)
        assert gateway.model()["current_length"] == 0
        assert not any(map(skipped, cycle.read("steps")))
        assert wait_for(lambda: "Select the drafter `none`" in warnings(gateway))
