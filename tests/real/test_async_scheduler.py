"""The mixin under vLLM's real `AsyncScheduler`, which GPUs use and the CPU platform turns off."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import serve, site, torch_address, wait_for
from tests.real.cycle import KEEP_ASYNC
from tests.tiny import FIVE, expected_counts, greedy_text

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.latest_only]

# Runs in every process of the engine, and records the steps in flight.
SITE = """
import json
from draftgate.engine.length.steering import SteeredScheduler

update = SteeredScheduler.update_from_output

def update_and_record(self, *args):
    step = [[kind.__name__ for kind in type(self).__mro__], len(self.steering._flights)]
    with open({record!r}, "a") as record:
        print(json.dumps(step), file=record)
    return update(self, *args)

SteeredScheduler.update_from_output = update_and_record
"""


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return tmp_path_factory.mktemp("async") / "steps.jsonl"


@pytest.fixture(scope="module")
def gateway(record, vllm):
    model = FIVE["dspark"].model(candidate_lengths=[0, 1, 3]) | {"per_request_length": True}
    env = site(record.parent, KEEP_ASYNC + SITE.format(record=str(record)))
    env |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # as on GPUs
    with serve({"models": {"tiny": model}}, env=env, vllm=vllm) as served:
        yield served


def write(gateway, prompt, max_tokens, **fields):
    assert gateway.text(prompt, max_tokens, **fields) == greedy_text(prompt, max_tokens)


def total(gateway, name):
    return gateway.metrics().get(f"draftgate_{name}_total")


def test_a_user_who_asks_for_spawn_gets_a_new_interpreter(gateway):
    core = gateway.engine_core()
    assert torch_address(core) != torch_address(core.parent())


def test_auto_measures_overlapping_steps_and_keeps_the_greedy_text(gateway, record):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda prompt: write(gateway, prompt, 70), ["abc", "mno"]))
    steps = [json.loads(line) for line in record.read_text().splitlines()]
    assert all("AsyncScheduler" in bases for bases, _ in steps)
    assert max(in_flight for _, in_flight in steps) == 2
    assert wait_for(lambda: gateway.metrics().get("draftgate_proposal_gain_ratio")) > 0
    assert gateway.model()["num_speculative_tokens"] == "auto"


@pytest.mark.parametrize("length", [3, 0, 1])
def test_a_set_length_is_what_gets_verified_and_counted(gateway, length):
    assert gateway.change("tiny", num_speculative_tokens=length).is_success
    names = ("decode_steps", "decode_tokens", "draft_tokens", "allowed_draft_tokens")
    before = [total(gateway, name) for name in names]
    write(gateway, "abc", 24)
    added = [total(gateway, name) - was for name, was in zip(names, before, strict=True)]
    steps = expected_counts("dspark", "abc", 24, length).drafts if length else 23
    assert added == [steps, 23, steps * length, steps * length]


def test_the_text_holds_while_the_length_changes_in_flight(gateway):
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write, gateway, "abc", 60)
        while not writing.done():
            for length in (3, 0, 1, "auto"):
                assert gateway.change("tiny", num_speculative_tokens=length).is_success
        writing.result()


def test_a_lowered_request_does_not_cut_the_placeholders_that_all_requests_share(gateway):
    def lowered(limit):
        write(gateway, "abc", 24, vllm_xargs={"num_speculative_tokens": limit})

    assert gateway.change("tiny", num_speculative_tokens=3).is_success
    before = total(gateway, "draft_tokens")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lowered, [0, 1, 3]))
    drafted = sum(sum(expected_counts("dspark", "abc", 24, length).drafted) for length in (1, 3))
    assert total(gateway, "draft_tokens") - before == drafted
