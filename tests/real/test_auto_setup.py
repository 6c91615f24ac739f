"""What `auto` asks of vLLM, as vLLM's own parser and config read it. No engine starts."""

import json

import pytest

from draftgate.config.vllm.versions import NEWEST
from tests.harness import probe
from tests.tiny import FIVE, checkpoint

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.latest]

TABLE = "num_speculative_tokens_per_batch_size"
OWN_TABLE = [[1, 4, 3], [5, 8, 1]]
CANDIDATES = [0, 1, 3, 7]


def case(length="auto", candidates=CANDIDATES, keys=None, options=None, no_copies=None, **rest):
    speculation = {
        "method": "eagle3",
        "learned": True,
        "vllm_config": FIVE["eagle3"].drafter(**keys or {}),
        "length": length,
        "default_length": 3,
        "candidates": candidates,
        "no_copies": no_copies,
    }
    options = {"max_model_len": 256, "enforce_eager": True, **(options or {})}
    model = str(checkpoint("target"))
    return {"model": model, "options": options, "speculation": speculation, **rest}


@pytest.fixture(scope="module")
def found(tmp_path_factory, vllm):
    experts = tmp_path_factory.mktemp("experts")
    config = json.loads((checkpoint("target") / "config.json").read_text())
    config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    (experts / "config.json").write_text(json.dumps(config | {"num_experts": 4}))
    mamba = tmp_path_factory.mktemp("mamba")
    layers = {"architectures": ["Mamba2ForCausalLM"], "model_type": "mamba2"}
    (mamba / "config.json").write_text(json.dumps(layers))
    graphs = {"enforce_eager": False}
    parallel = {"data_parallel_size": 2}
    specialized = {"additional_config": {"decode_backend": "latency_specialized"}}
    own = tmp_path_factory.mktemp("own")
    config = json.loads((checkpoint("eagle3") / "config.json").read_text())
    (own / "config.json").write_text(json.dumps(config | {"n_predict": 2}))
    cases = {
        "auto": case(),
        "few sequences": case(options={"max_num_seqs": 10}),
        "fixed": case(5, []),
        "fixed, no copies": case(5, [], no_copies="planted"),
        "fixed, lowered": case(5, [], no_copies="planted", per_request=True),
        "left to vllm": case(None, [], keys={"model": str(own)}),
        "no drafter": case(per_request=True) | {"speculation": None},
        "table": case(keys={TABLE: OWN_TABLE}),
        "dense ranks": case(options=parallel),
        "expert ranks": case(options=parallel, configure=False) | {"model": str(experts)},
        "ray ranks": case(options=parallel | {"data_parallel_backend": "ray"}, configure=False),
        "mamba": case(options=graphs, configure=False) | {"model": str(mamba)},
        "one sequence": case(options=graphs | {"max_num_seqs": 1}, configure=False),
        "adaptive": case(keys={"enable_adaptive_verification": True}, configure=False),
        "prefill": case(keys={"prefill_skip_draft_verification": True}, configure=False),
        "monokernel": case(
            options={"monokernel": True} if vllm == NEWEST else specialized,
            per_request=True,
            configure=False,
        ),
        "cpu": case(options=graphs, configure=False),
        "eager gpu": case(gpu=True, configure=False),
        "gpu": case(options=graphs, gpu=True, configure=False),
        "ray workers": case(
            options=graphs | {"distributed_executor_backend": "ray"}, gpu=True, configure=False
        ),
        # Last, since they take methods from vLLM.
        "no graph hook": case(options=graphs, gpu=True, older_planner=True, configure=False),
        "no hook": case(older_client=True, configure=False),
    }
    return probe("auto_probe", vllm, cases)


@pytest.mark.parametrize("name", ["auto", "few sequences"])
def test_every_candidate_is_declared_near_the_largest_batch_so_that_it_gets_graphs(found, name):
    assert sorted(found[name]["by batch"][-len(CANDIDATES) :]) == CANDIDATES
    assert set(found[name]["by batch"]) == set(CANDIDATES)
    assert found[name]["asked"]["num_speculative_tokens"] == 7


def test_a_large_full_batch_gets_graphs_at_the_shortest_length(found):
    assert (found["auto"]["by batch"][-1], found["few sequences"]["by batch"][-1]) == (0, 7)


def test_a_note_says_when_there_are_too_few_sequences_for_every_graph(found):
    assert "captured graphs" in found["one sequence"]["notes"][0]


@pytest.mark.parametrize("name", ["no graph hook", "ray workers"])
def test_where_graphs_cannot_be_bounded_the_table_stays_and_a_note_says_so(found, vllm, name):
    assert found[name]["asked"] == found["auto"]["asked"]
    assert found[name]["scheduler"]
    on_ray = name == "ray workers" and vllm == NEWEST
    assert ("start elsewhere" if on_ray else "query_lens") in found[name]["notes"][0]


@pytest.mark.parametrize("name", ["cpu", "eager gpu", "gpu"])
def test_graphs_get_a_note_only_where_they_are_captured_and_unbounded(found, vllm, name):
    noted = any("graphs" in note for note in found[name]["notes"])
    assert noted == (name == "gpu" and vllm != NEWEST)


def test_a_fixed_length_gets_no_table_and_our_scheduler_only_for_predictions(found):
    assert found["fixed"]["asked"] == FIVE["eagle3"].drafter(num_speculative_tokens=5)
    assert found["fixed"]["scheduler"] and found["fixed, no copies"]["scheduler"] is None
    assert (found["fixed, no copies"]["setting"], found["fixed, no copies"]["notes"]) == (5, [])


def test_per_request_lengths_alone_need_the_scheduler_but_no_table(found):
    assert found["fixed, lowered"]["asked"] == found["fixed"]["asked"]
    assert found["fixed, lowered"]["scheduler"]


def test_a_length_left_to_vllm_is_read_back(found):
    assert "num_speculative_tokens" not in found["left to vllm"]["asked"]
    assert found["left to vllm"]["setting"] == 2  # the checkpoint's n_predict


def test_no_drafter_is_length_0(found):
    assert (found["no drafter"]["setting"], found["no drafter"]["scheduler"]) == (0, None)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("table", TABLE),
        ("expert ranks", "deadlock"),
        ("ray ranks", "start elsewhere"),
        ("adaptive", "enable_adaptive_verification"),
        ("prefill", "prefill_skip_draft_verification"),
        ("monokernel", "monokernel"),
        ("mamba", "Mamba layers"),
        ("no hook", "call_utility_all_async"),
    ],
)
def test_where_auto_cannot_apply_the_default_length_is_fixed_and_a_note_says_why(
    found, name, reason
):
    assert (found[name]["setting"], found[name]["candidates"]) == (3, [])
    # Where it can, our scheduler stays, for lookups and predictions.
    assert bool(found[name]["scheduler"]) == (name in ("table", "expert ranks", "mamba"))
    assert found[name]["asked"].get(TABLE) == {"table": OWN_TABLE}.get(name)
    assert found[name]["notes"][0].startswith("`auto` does not apply")
    assert reason in found[name]["notes"][0]


def test_the_users_own_table_is_kept(found):
    assert found["table"]["by batch"][:6] == [3, 3, 3, 3, 1, 1]


def test_a_note_says_when_requests_cannot_lower_their_length_either(found):
    assert "`per_request_length` does not apply" in found["monokernel"]["notes"][1]


def test_a_dense_models_ranks_get_auto_only_where_vllm_keeps_the_table(found, vllm):
    ranks = found["dense ranks"]
    if vllm == NEWEST:
        assert set(ranks["by batch"]) == set(CANDIDATES)
    else:
        assert ranks["setting"] == 3
        assert "deadlock" in ranks["notes"][0]
