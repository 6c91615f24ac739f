"""The GPU graphs of `auto`, beside those that vLLM itself plans for each length fixed."""

import pytest

from tests.real import graph_cases
from tests.real.graph_cases import (
    BATCHES,
    all_graphs,
    altered,
    at_default_length,
    batches,
    case,
    lost_graphs,
    worst_padding,
)
from tests.tiny import FIVE

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.rig]

CANDIDATES = {
    "mtp": [0, 1, 2, 3, 5, 7, 15],
    "gemma4_mtp": [0, 1, 2, 3, 5, 7, 15],
    "eagle3": [0, 1, 2, 3, 5, 7, 15],
    "dflash, block 8": [0, 1, 3, 5, 7],
    "dflash, block 16": [0, 3, 7, 11, 15],
    "dspark, block 7": [0, 1, 3, 5, 7],
    "ngram": [0, 1, 2, 4, 8],
}
"""With the lookup's own length, where there is one."""
GRID = [f"{name}/{batch}" for name in CANDIDATES for batch in BATCHES]
AT_DEFAULT = [
    *(f"{name}/None" for name in CANDIDATES),
    *("L40S", "B200", "gpt-oss", "many candidates", "large cap"),
]
OWN = {
    "token sizes": {"cudagraph_capture_sizes": [8, 24, 96]},
    "largest size": {"max_cudagraph_capture_size": 128},
    "request sizes": {"compilation_config": {"decode_cudagraph_capture_request_sizes": [3, 50]}},
    "most requests": {"compilation_config": {"max_decode_cudagraph_capture_requests": 20}},
    "most tokens": {"compilation_config": {"max_decode_cudagraph_capture_tokens": 96}},
    "prefill sizes": {"compilation_config": {"prefill_cudagraph_capture_token_sizes": [40, 700]}},
    "no decode graphs": {"compilation_config": {"decode_cudagraph_capture_request_sizes": []}},
    "decode only": {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}},
    "no graphs": {"compilation_config": {"cudagraph_mode": "NONE"}},
    "interactivity": {"performance_mode": "interactivity"},
}
OFF = ["no decode graphs", "no graphs"]
EVERY = list(dict.fromkeys([*GRID, *AT_DEFAULT, *OWN, "draft model", "five requests"]))
WITH_GRAPHS = [name for name in EVERY if name not in OFF]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    drafters = graph_cases.drafters(folder)
    eagle, dflash = drafters["eagle3"], drafters["dflash, block 16"]
    gpt_oss = altered(
        "target", folder / "oss", architectures=["GptOssForCausalLM"], model_type="gpt_oss"
    )
    small = {"method": "draft_model", "model": altered("draft_model", folder / "small")}
    cases = {
        **{
            f"{name}/{batch}": case(entry, batch, unbounded=name in ("eagle3", "ngram"))
            for name, entry in drafters.items()
            for batch in BATCHES
        },
        **{name: case(eagle, 128, options) for name, options in OWN.items()},
        "L40S": case(dflash, gpu="L40S", worker=True),
        "B200": case(eagle, gpu="B200"),
        "gpt-oss": case(eagle | {"model": gpt_oss}),
        "many candidates": case(FIVE["eagle3"].model(candidate_lengths=list(range(12)))),
        "draft model": case(eagle | {"drafter": small}, 128),
        "five requests": case(eagle, 5),
        "large cap": case(eagle, None, {"max_cudagraph_capture_size": 1024}),
        "capped block": case(dflash, 128, OWN["largest size"]),
    }
    return graph_cases.run(cases)


def full_sizes(engine, length):
    """The batch sizes that the target's full graphs have at one length."""
    return sorted({padded for full, padded in engine["decode"][str(length)]["target"] if full})


@pytest.mark.parametrize("name", CANDIDATES)
def test_every_default_candidate_has_full_graphs(found, name):
    auto = found[f"{name}/None"]["auto"]
    assert [int(length) for length in auto["decode"] if full_sizes(auto, length)] == CANDIDATES[
        name
    ]


@pytest.mark.parametrize("name", AT_DEFAULT)
def test_auto_captures_at_most_five_times_the_graphs_of_the_default_length(found, name):
    auto, fixed = found[name]["auto"], at_default_length(found[name])
    assert auto["max_num_seqs"] == (256 if name == "L40S" else 1024)
    assert 0 < auto["graphs"]["target"] <= 5 * fixed["graphs"]["target"]
    # Fused draft steps take a set of graphs for each candidate, on a grid that is vLLM's alone.
    assert all_graphs(auto) <= max(5, len(auto["decode"]) - 1) * all_graphs(fixed)


def test_left_alone_vllm_captures_far_more_and_still_misses_a_full_batch(found):
    large = found["eagle3/None"]
    assert all_graphs(large["unbounded"]) > 10 * all_graphs(at_default_length(large))
    missed = {length for _, length, n in lost_graphs(found["eagle3/32"], "unbounded") if n == 32}
    assert len(missed) == 6


@pytest.mark.parametrize("name", CANDIDATES)
def test_a_full_batch_of_32_has_a_full_graph_at_every_length(found, name):
    lengths = found[f"{name}/32"]["auto"]["decode"].values()
    assert [parts["target"][-1] for parts in lengths] == [[True, 32]] * len(CANDIDATES[name])


@pytest.mark.parametrize("name", WITH_GRAPHS)
def test_target_and_drafter_have_a_full_graph_wherever_the_fixed_length_has(found, name):
    assert any(had for _, (had, _), _ in batches(found[name]))
    assert lost_graphs(found[name]) == []


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        *((name, {"first", "steps"}) for name in ("mtp", "gemma4_mtp", "eagle3")),
        *((name, {"block"}) for name in CANDIDATES if "block" in name),
    ],
)
def test_the_drafter_has_graphs_of_its_own(found, name, parts):
    graphs = found[f"{name}/None"]["auto"]["graphs"]
    assert {part for part, count in graphs.items() if count} == {"target", *parts}


@pytest.mark.parametrize("name", EVERY)
def test_no_batch_is_padded_to_more_than_twice_what_the_fixed_length_pads_it_to(found, name):
    assert worst_padding(found[name]) <= 2


@pytest.mark.parametrize("name", EVERY)
def test_mixed_batches_keep_their_piecewise_graphs_with_no_more_padding(found, name):
    for fixed in found[name]["fixed"].values():
        for had, has in zip(fixed["mixed"], found[name]["auto"]["mixed"], strict=True):
            assert had is None or has <= had


@pytest.mark.parametrize("name", ["mtp/None", "gemma4_mtp/None", "eagle3/None", "gpt-oss"])
def test_without_a_block_no_graph_is_wider_than_at_a_fixed_length(found, name):
    widest = max(fixed["widest"] for fixed in found[name]["fixed"].values())
    assert found[name]["auto"]["widest"] == widest == (1024 if name == "gpt-oss" else 512)


@pytest.mark.parametrize("batch", BATCHES)
def test_ngram_captures_no_wider_than_vllm_left_alone_and_fewer_once_they_are_many(found, batch):
    auto, before = (found[f"ngram/{batch}"][side] for side in ("auto", "unbounded"))
    assert auto["widest"] <= before["widest"]
    assert all_graphs(auto) <= max(all_graphs(before), 64)


def test_a_worker_in_a_process_of_its_own_plans_the_same_graphs(found):
    assert found["L40S"]["worker"] == found["L40S"]["auto"]


def test_the_users_token_sizes_set_the_graphs(found):
    auto = found["token sizes"]["auto"]
    assert set(auto["mixed"]) == {8, 24, 96, None}
    assert {2, 6, 24} <= set(full_sizes(auto, 3))
    assert auto["widest"] == 96


def test_the_users_request_sizes_are_the_only_ones_at_every_length(found):
    auto = found["request sizes"]["auto"]
    assert [full_sizes(auto, length) for length in auto["decode"]] == [[3, 50]] * 7


def test_the_users_prefill_sizes_are_the_only_ones(found):
    assert set(found["prefill sizes"]["auto"]["mixed"]) == {40, 700, None}


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("largest size", 128), ("capped block", 128), ("most tokens", 96), ("most requests", 20 * 16)],
)
def test_no_graph_is_wider_than_the_users_limit(found, name, tokens):
    assert found[name]["auto"]["widest"] == tokens


def test_the_users_limit_wins_over_a_block_drafters_graphs(found):
    lost = lost_graphs(found["capped block"])
    assert {part for part, _, _ in lost} == {"block"}
    assert min(requests for _, _, requests in lost) == 128 // 16 + 1


@pytest.mark.parametrize("name", OFF)
def test_graphs_that_the_user_turned_off_stay_off(found, name):
    assert all_graphs(found[name]["auto"]) == 0


@pytest.mark.parametrize("name", ["interactivity", "token sizes", "request sizes"])
def test_where_the_user_chose_the_sizes_auto_pads_no_more_than_the_fixed_length(found, name):
    assert worst_padding(found[name]) == 1
