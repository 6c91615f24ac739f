"""What `check` says of the cache that is held for the longest length."""

import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.cli.main import main
from draftgate.drafters.checkpoints.checkpoint import Settings
from draftgate.drafters.checks.memory import Footprint, reserve
from tests.unit.checkpoints import (
    BODY,
    DELTA_NET,
    DFLASH,
    FC,
    GRANITE,
    KIMI,
    NEMOTRON,
    TARGET,
    only,
    plan,
    plan_pair,
    without,
    write,
)

# A state is 8 layers of 1 MiB of cells, and of 12 KiB for each of 3 + K tokens in the convolution.
# At K = 15 that is 16 × 9.69 - 8.28 = 147 MiB more, and at K = 3, 4 × 8.56 - 8.28 = 26 MiB.
HYBRID = TARGET | DELTA_NET
# A token is 12 layers × keys and values × 8 heads × 128 × 2 bytes = 48 KiB.
DENSE = TARGET | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def footprint(config, **engine):
    return Footprint(Settings(config), engine)


def test_default_candidates_on_a_hybrid_target_warn_with_figures_and_remedies(tmp_path):
    assert only(plan_pair(tmp_path, DFLASH, target=HYBRID), "warning") == (
        "the longest candidate, 15, is paid for at every length: each request holds 147 MiB of "
        "each GPU's KV cache for 15 more recurrent states, so a batch of 256 would need 37 GiB. "
        "Requests that do not fit wait. For 26 MiB a request, set `candidate_lengths: [0, 3]` "
        """(--spec-tokens auto --speculative-config '{"candidate_lengths": [0, 3]}'), or fix """
        "num_speculative_tokens (--spec-tokens 3). To cap a batch at 4.6 GiB, lower max_num_seqs "
        "(--max-num-seqs 32)."
    )


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [
        ([], ["auto", 3, "auto"]),
        (["--spec-tokens", "15"], [3, 15]),
        (["--spec-tokens", "auto", "--speculative-config.candidate_lengths", "15"], ["auto"] * 2),
        (["--spec-tokens", "15", "--speculative-config.candidate_lengths", "0,7"], [3, 15]),
    ],
)
def test_each_remedy_can_be_pasted_and_ends_the_finding(tmp_path, capsys, flags, lengths):
    target, draft = write(tmp_path / "t", HYBRID, BODY), write(tmp_path / "d", DFLASH, FC)

    def check(*more):
        assert main(["check", target, "--spec-model", draft, "--json", *flags, *more]) == 0
        return json.loads(capsys.readouterr().out)

    [finding] = check()["findings"]
    after = [check(*shlex.split(words)) for words in re.findall(r"\((--.*?)\)", finding["message"])]
    assert [result["findings"] for result in after] == [[]] * len(lengths)
    drafters = [result["models"][target]["drafters"]["dflash"] for result in after]
    assert [drafter["num_speculative_tokens"] for drafter in drafters] == lengths


@pytest.mark.parametrize("chosen", [{"num_speculative_tokens": 15}, {"candidate_lengths": [0, 15]}])
def test_lengths_that_the_operator_chose_get_only_a_note(tmp_path, chosen):
    assert "holds 147 MiB" in only(plan_pair(tmp_path, DFLASH, target=HYBRID, **chosen), "note")


def test_the_figures_are_for_one_gpu_and_the_configured_batch(tmp_path):
    engine = {"tensor_parallel_size": 2, "max_num_seqs": "1024"}
    message = only(plan_pair(tmp_path, DFLASH, target=HYBRID, engine=engine), "warning")
    assert "holds 73 MiB" in message
    assert "a batch of 1024 would need 73 GiB" in message


def test_a_lookup_drafter_pays_for_states_but_reserves_no_tokens(tmp_path):
    result = plan(write(tmp_path, HYBRID, BODY), {"method": "ngram"})
    assert "8 more recurrent states" in only(result, "warning")
    assert reserve(footprint(DENSE), "ngram", 8).size == 0


@pytest.mark.parametrize(
    ("target", "engine"),
    [
        (DENSE, {"max_num_seqs": 16384}),
        (HYBRID, {"use_replayssm": True}),
        (HYBRID, {"tensor_parallel_size": 8}),
    ],
)
def test_a_small_reserve_goes_unmentioned(tmp_path, target, engine):
    assert plan_pair(tmp_path, DFLASH, target=target, engine=engine, lookup=False).findings == ()


def test_tokens_ahead_are_mentioned_where_a_token_is_large(tmp_path):
    # 3 MiB a token, and a block of 16.
    wide = DENSE | {"num_key_value_heads": 128, "head_dim": 512}
    message = only(plan_pair(tmp_path, DFLASH, target=wide), "warning")
    assert "holds 48 MiB of each GPU's KV cache for 16 tokens ahead" in message


GEMMA_LAYERS = {
    "layer_types": ["sliding_attention", "full_attention"] * 6,
    "num_kv_shared_layers": 8,
    "num_global_key_value_heads": 1,
    "global_head_dim": 512,
}


@pytest.mark.parametrize(
    ("config", "engine", "kib"),
    [
        (DENSE, {}, 48),
        (DENSE, {"kv_cache_dtype": "fp8_e4m3"}, 24),
        (DENSE, {"dtype": "float32", "kv_cache_dtype": "auto"}, 96),
        (DENSE, {"pipeline_parallel_size": 2}, 24),
        (DENSE, {"tensor_parallel_size": 16}, 6),  # A head is never split.
        (DENSE | {"kv_lora_rank": 448, "qk_rope_head_dim": 64}, {"tensor_parallel_size": 8}, 12),
        (DENSE | GEMMA_LAYERS, {}, 2 * 4 + 2 * 2),
        (DENSE | DELTA_NET, {}, 4 * 4),
        (DENSE | NEMOTRON, {}, 2 * 4),
        (DENSE | KIMI, {}, 4 * 4),
        (DENSE | without(GRANITE, "layer_types"), {}, 48),
    ],
)
def test_a_token_takes_room_in_the_layers_that_keep_keys_and_values(config, engine, kib):
    assert footprint(config, **engine).token_bytes() == kib * 1024


def test_an_interval_stands_in_for_the_list_of_layers():
    spaced = without(HYBRID, "layer_types") | {"full_attention_interval": 3}
    assert footprint(spaced).state_bytes(0) == 8 * (1024 + 3 * 12) * 1024


FAMILIES = st.sampled_from([DELTA_NET, NEMOTRON, GRANITE, KIMI])


@given(FAMILIES, st.integers(1, 63), st.sampled_from([1, 2, 4]))
def test_each_further_token_costs_more_than_a_state(family, length, ranks):
    target = footprint(DENSE | family, tensor_parallel_size=ranks)
    step = reserve(target, "mtp", length + 1).size - reserve(target, "mtp", length).size
    assert step > target.state_bytes(0) > 0


ODD = st.sampled_from([None, 0, -1, 2**52, 1.5, True, "x", [], [[]], {}])
OPTIONS = ["tensor_parallel_size", "pipeline_parallel_size", "max_num_seqs", "dtype"]


@given(FAMILIES, st.data())
def test_odd_values_in_a_config_are_never_an_error_of_this_check(tmp_path, family, data):
    config = DENSE | family
    config |= data.draw(st.dictionaries(st.sampled_from(sorted(config)), ODD, max_size=4))
    engine = data.draw(st.dictionaries(st.sampled_from(OPTIONS), ODD))
    assert plan(write(tmp_path, config, BODY), {"method": "ngram"}, engine=engine).errors == ()
