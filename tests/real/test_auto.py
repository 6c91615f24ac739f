"""`auto`, live changes and per-request lengths, on one real engine with a tiny drafter."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import serve, torch_address, wait_for
from tests.real.cycle import Cycle, step_seconds
from tests.tiny import FIVE, expected_counts, greedy_text

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

CANDIDATES = [0, 1, 2, 4]
TOTALS = ("draft_tokens", "decode_steps", "decode_tokens", "allowed_draft_tokens")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    model = FIVE["eagle3"].model(candidate_lengths=CANDIDATES, lookup=False)
    model |= {"per_request_length": True}
    cycle = Cycle(tmp_path_factory.mktemp("cycle"))
    config = {"server": {"metrics_window": 5}, "models": {"tiny": model}}
    with serve(config, env=cycle.env) as served:
        yield served


def set_length(gateway, length):
    response = gateway.change("tiny", wait=False, num_speculative_tokens=length)
    assert response.status_code == 200, response.text


def counted(gateway, work):
    """What some work adds to the totals."""
    before = gateway.metrics()
    work()
    after = gateway.metrics()
    names = {name: f"draftgate_{name}_total" for name in TOTALS}
    return {name: after.get(full) - before.get(full) for name, full in names.items()}


def write(gateway, prompt, max_tokens, limit=None):
    extra = {} if limit is None else {"vllm_xargs": {"num_speculative_tokens": limit}}
    assert gateway.text(prompt, max_tokens, **extra) == greedy_text(prompt, max_tokens)


def test_auto_is_the_default_and_keeps_the_greedy_text_and_gives_a_gain_ratio(gateway):
    assert gateway.model()["num_speculative_tokens"] == "auto"
    assert gateway.model()["candidate_lengths"] == CANDIDATES
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda prompt: write(gateway, prompt, 80), ["abc", "mno", "xyz"]))
    # The scheduler's clock goes by the work done, so each length's true gain is known.
    tokens = {k: expected_counts("eagle3", "abc", 260, k).mean_accepted_length for k in (1, 2, 4)}
    gains = {k: tokens[k] * step_seconds(0) / step_seconds(k) for k in tokens} | {0: 1}
    write(gateway, "abc", 600)
    best = max(gains.values())
    assert gains[gateway.model()["current_length"]] > 0.9 * best > 1.2
    assert gateway.metrics().get("draftgate_proposal_gain_ratio") == pytest.approx(best, rel=0.15)
    assert not [warning for warning in gateway.model()["warnings"] if "length" in warning]


def test_the_gain_ratio_looks_back_as_far_as_metrics_window(gateway):
    def gain():
        return gateway.metrics().get("draftgate_proposal_gain_ratio")

    wait_for(lambda: gateway.text("abc", 40) and gain(), timeout=120)
    wait_for(lambda: gain() is None, timeout=20)


def test_a_cpu_engine_forks_its_core_instead_of_importing_vllm_again(gateway):
    core = gateway.engine_core()
    assert torch_address(core) == torch_address(core.parent())


def test_each_candidate_applies_at_once_with_no_restart(gateway):
    core = gateway.engine_core().pid
    for length in (4, 0, 1, 2):
        set_length(gateway, length)
        assert gateway.model()["num_speculative_tokens"] == length
        steps = expected_counts("eagle3", "abc", 30, length).drafts if length else 29
        assert counted(gateway, lambda: write(gateway, "abc", 30)) == {
            "draft_tokens": steps * length,
            "decode_steps": steps,
            "decode_tokens": 29,
            "allowed_draft_tokens": steps * length,
        }
    assert gateway.metrics().get("draftgate_proposal_gain_ratio") is None
    set_length(gateway, "auto")
    assert gateway.model()["num_speculative_tokens"] == "auto"
    write(gateway, "abc", 30)
    assert gateway.engine_core().pid == core


def test_another_length_gets_a_409_that_lists_the_candidates(gateway):
    set_length(gateway, 2)
    response = gateway.change("tiny", num_speculative_tokens=3)
    assert response.status_code == 409
    assert "0, 1, 2, 4" in response.json()["error"]["message"]
    assert gateway.model()["num_speculative_tokens"] == 2


@pytest.mark.parametrize(("limit", "length"), [(0, 0), (1, 1), (3, 3), (9, 4)])
def test_a_request_can_lower_its_length_but_not_raise_it(gateway, limit, length):
    set_length(gateway, 4)
    steps = expected_counts("eagle3", "abc", 30, length).drafts if length else 29
    totals = counted(gateway, lambda: write(gateway, "abc", 30, limit))
    assert totals["decode_steps"] == steps
    assert totals["draft_tokens"] == totals["allowed_draft_tokens"] == steps * length


def test_a_lowered_request_leaves_the_rest_of_its_batch_alone(gateway):
    def together():
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda limit: write(gateway, "abc", 40, limit), [0, 1, None]))

    set_length(gateway, 4)
    drafted = sum(sum(expected_counts("eagle3", "abc", 40, length).drafted) for length in (1, 4))
    totals = counted(gateway, together)
    assert totals["draft_tokens"] == totals["allowed_draft_tokens"] == drafted


@pytest.mark.parametrize("bad", [-1, 1.5, "many", True, [1]])
def test_a_bad_per_request_length_gets_a_400(gateway, bad):
    body = {"prompt": "abc", "vllm_xargs": {"num_speculative_tokens": bad}}
    response = gateway.http.post("/v1/completions", json=body)
    assert response.status_code == 400
    assert "num_speculative_tokens" in response.json()["error"]["message"]
    write(gateway, "abc", 4)
