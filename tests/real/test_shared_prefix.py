"""A drafter that needs the whole of a long shared prefix in its cache.

The engine schedules asynchronously and has worker processes, as on GPUs.
"""

import itertools
from collections import Counter

import pytest

from draftgate.config.vllm.versions import NEWEST, OLDEST
from tests.harness import serve, wait_for
from tests.real import copying
from tests.real.cycle import FORKED_WORKERS, KEEP_ASYNC, NO_SPINNING, TOKENS, Cycle, off
from tests.tiny import ALPHABET, Pair, expected_counts, greedy_text

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.latest]

PREFIX = 440
"""Tokens. An answer's drafts are read from a cached block of it, and not from its last."""
LENGTH = 3
RANKS = {OLDEST: 2, NEWEST: 1}  # Triton's interpreter cannot run on two.
STARTS = itertools.cycle(ALPHABET)


@pytest.fixture(scope="module")
def cycle(tmp_path_factory, vllm):
    cycle = Cycle(tmp_path_factory.mktemp("cycle"), KEEP_ASYNC + NO_SPINNING)
    model = Pair("eagle3", "target", "far_eagle3").model(candidate_lengths=[0, 1, LENGTH])
    model["engine"] |= {"tensor_parallel_size": RANKS[vllm], "distributed_executor_backend": "mp"}
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    model["env"] |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", **loopback, **FORKED_WORKERS}
    with (
        cycle.switch("settles"),
        serve({"models": {"m": model}}, env=cycle.env, vllm=vllm) as cycle.gateway,
    ):
        yield cycle


def new_prefix():
    """No two have the same letter in the same place, so what one leaves behind is no help."""
    return greedy_text(next(STARTS), PREFIX)


def prefills(steps):
    """The requests that got nothing from the prefix cache."""
    return sum(step["hits"].count(0) for step in steps)


def holed_prefix(cycle):
    """One that went into the prefix cache while the drafter was skipped."""
    cycle.select(0)
    cycle.until(off, cycle.suited)
    prefix = new_prefix()
    steps, runs = cycle.watch(lambda: cycle.suited(prefix, 2))
    assert off(steps) and prefills(steps) == 1 and not runs
    return prefix


def acceptance(cycle, prefix):
    """The tokens accepted in an answer at a fixed length ÷ those due, and the answer's steps."""

    def total(name):
        return cycle.gateway.metrics().get(f"draftgate_{name}_total")

    cycle.select(LENGTH)
    accepted, output = total("accepted_tokens"), total("output_tokens")
    steps, _ = cycle.watch(lambda: cycle.suited(prefix))
    wait_for(lambda: total("output_tokens") >= output + TOKENS)
    due = sum(expected_counts("eagle3", prefix, TOKENS, LENGTH).accepted)
    return (total("accepted_tokens") - accepted) / due, steps


def test_holes_in_a_cached_prefix_lower_acceptance_until_one_request_has_mended_it(cycle):
    prefix = holed_prefix(cycle)
    with cycle.switch("no-mending"):
        share, steps = acceptance(cycle, prefix)
    assert share < 0.3 and prefills(steps) == 0
    after = [acceptance(cycle, prefix) for _ in range(2)]
    assert [(share, prefills(steps)) for share, steps in after] == [(1, 1), (1, 0)]


@pytest.fixture
def head_alone(cycle):
    with cycle.switch("no-lookup"):
        yield


def test_a_trial_mends_a_shared_prefix_once_and_drafting_resumes_with_no_other_loss(
    cycle, vllm, head_alone
):
    bystander = new_prefix()
    assert acceptance(cycle, bystander)[0] == 1
    cycle.select("auto")
    cycle.until(off, cycle.unsuited)
    prefix = holed_prefix(cycle)
    cycle.select("auto")

    def together():
        prompts = [prefix + greedy_text(prefix, more) for more in range(3)]
        choices = cycle.gateway.complete(prompts, TOKENS)["choices"]
        assert [choice["text"] for choice in choices] == [greedy_text(p, TOKENS) for p in prompts]

    steps, runs = cycle.watch(lambda: cycle.until(cycle.drafting, together))
    assert prefills(steps) == 1
    ran = sum(step["action"] != "skip" for step in steps)
    assert list(Counter(runs).values()) == [ran] * RANKS[vllm]  # All ranks, in the same steps.
    for cached in (prefix, bystander):
        share, steps = acceptance(cycle, cached)
        assert (share, prefills(steps)) == (1, 0)
    assert cycle.gateway.metrics().get("vllm:num_preemptions_total") == 0


def test_skipped_steps_sample_as_drafted_ones_do(cycle):
    cycle.assert_skipped_steps_sample_alike()


def test_lookup_and_predictions_draft_ahead_of_what_the_scheduler_has_seen(cycle):
    cycle.select("auto")
    counts = copying.assert_copies_its_own_text(cycle.gateway, 150)
    assert sum(map(bool, counts.position_accepted_tokens)) == 15
    copying.assert_copies_nothing_of_another_request(cycle.gateway)
    cycle.select(LENGTH)
    copying.assert_a_wrong_prediction_changes_nothing(cycle.gateway)
