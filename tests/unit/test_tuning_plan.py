"""What a run decides before and between measurements: arms, requests, sizes, order and time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.config.schema import Config, only_model
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.resolved import resolve_model
from draftgate.host import hardware
from draftgate.measuring.load import batch, size_for
from draftgate.measuring.requests import Defaults, Request, Screening, take
from draftgate.prompts.records import Prompt
from draftgate.tuning.arms import arm_for, for_sweep, holds_secret, with_winner
from draftgate.tuning.ranking import recommend
from draftgate.tuning.results import Recommendation
from draftgate.tuning.sweep import seconds_left, shuffled
from tests.tiny import checkpoint
from tests.unit.checkpoints import TARGET, write
from tests.unit.tuning_runs import arm, run_of


def plan_arm(config, drafter, lengths):
    return arm_for(resolve_model(*only_model(config), CheckpointCache()), drafter, lengths)


def config_with(**drafters):
    model = {
        "model": str(checkpoint("target")),
        "engine": {"max_num_seqs": 16},
        "drafters": drafters,
    }
    return Config.model_validate({"models": {"m": model}})


def requests(count, max_tokens=256, room=4096):
    return [
        Request(str(i), {"prompt": str(i), "max_tokens": max_tokens}, room) for i in range(count)
    ]


def test_a_fixed_drafter_is_swept_in_one_engine_with_its_own_length_included():
    config = config_with(
        lookup={"method": "ngram", "num_speculative_tokens": 13}, other={"method": "ngram"}
    )
    planned = plan_arm(config, "lookup", None)
    assert {1, 13, "auto"} < set(planned.lengths)
    assert 0 not in planned.lengths
    model = for_sweep(config, planned).models["m"]
    assert list(model.drafters) == [model.drafter] == ["lookup"]
    assert {*model.drafters["lookup"].candidate_lengths, "auto"} == {0, *planned.lengths}


def test_the_baseline_has_the_models_options_and_no_drafter():
    config = config_with(lookup={"method": "ngram", "engine": {"max_num_seqs": 4}})
    model = for_sweep(config, plan_arm(config, "none", None)).models["m"]
    assert (model.drafter, model.drafters, model.engine) == ("none", {}, {"max_num_seqs": 16})


def test_every_option_that_differs_from_the_baseline_is_named_and_secrets_are_not():
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 99}
    config = config_with(a={"method": "ngram", "engine": options, "env": {"HF_TOKEN": "hf_x"}})
    assert [(c.option, c.baseline, c.value) for c in plan_arm(config, "a", None).changes] == [
        ("engine.max_num_batched_tokens", None, 99),
        ("engine.max_num_seqs", 16, 4),
        ("env.HF_TOKEN", None, "(hidden)"),
    ]


def test_suffix_cannot_draft_from_an_earlier_measurement_but_can_once_it_serves():
    config = config_with(s={"method": "suffix"})
    planned = plan_arm(config, "s", (2, 4)).model_copy(update={"method": "suffix"})
    swept = for_sweep(config, planned).models["m"].drafters["s"]
    assert swept.vllm_keys == {"suffix_decoding_max_cached_requests": 0}
    won = with_winner(config.models["m"], planned, Recommendation(drafter="s", length=2, reason=""))
    assert won.drafters["s"].vllm_keys == {}


@pytest.mark.parametrize(("length", "candidates"), [(2, None), ("auto", (0, 2, 6))])
def test_the_winner_is_selected_as_it_was_measured(length, candidates):
    config = config_with(a={"method": "ngram"}, b={"method": "ngram", "prompt_lookup_max": 3})
    winner = Recommendation(drafter="b", length=length, reason="")
    model = with_winner(config.models["m"], plan_arm(config, "b", (2, 6)), winner)
    chosen = model.drafters[model.drafter]
    assert (chosen.num_speculative_tokens, chosen.candidate_lengths) == (length, candidates)
    assert (chosen.vllm_keys, list(model.drafters)) == ({"prompt_lookup_max": 3}, ["a", "b"])


@pytest.mark.parametrize(
    ("fastest", "auto", "candidates"), [(2, 150, None), (4, 150, (4, 6)), (4, 200, (0, 4, 6))]
)
def test_a_winner_that_vllm_refuses_as_the_longest_keeps_the_next_that_it_takes(
    tmp_path, fastest, auto, candidates
):
    # Above three MTP layers, the longest length must be a multiple of three.
    target = write(tmp_path, TARGET | {"num_nextn_predict_layers": 3}, {"mtp.fc.weight": [1]})
    config = Config.model_validate({"models": {"m": {"model": str(target), "drafter": "mtp"}}})
    planned = plan_arm(config, "mtp", (2, 4, 5, 6, 9))
    speeds = {k: [200 if k == fastest else 150] * 3 for k in (2, 4, 5, 6, 9)} | {"auto": [auto] * 3}
    swept = arm("mtp", speeds, candidates=planned.candidates, needs_longer=planned.needs_longer)
    model = with_winner(config.models["m"], swept, recommend(run_of(swept)))
    assert model.drafters["mtp"].candidate_lengths == candidates


def test_a_prompts_own_settings_beat_the_defaults_and_the_context_beats_both():
    prompts = [Prompt("1", "a", {"temperature": 0.9}), Prompt("2", "b"), Prompt("3", "c", raw=True)]
    made = Screening(True, [100, 0, 500], []).requests(prompts, Defaults(temperature=0.2))
    assert [request.limited(999).body for request in made] == [
        {"messages": [{"role": "user", "content": "a"}], "temperature": 0.9, "max_tokens": 100},
        {"prompt": "c", "temperature": 0.2, "max_tokens": 256},
    ]


@given(st.integers(1, 9), st.integers(-20, 20), st.integers(1, 30))
def test_no_prompt_is_ever_sent_twice_under_one_cache_salt(count, start, taken):
    sent = [r.body for _ in range(2) for r in take(requests(count), start, taken)]
    assert len({(body["prompt"], body["cache_salt"]) for body in sent}) == 2 * taken


@pytest.mark.parametrize(
    ("prefill", "step", "fixed", "expected"),
    [
        (0.04, 0.01, None, (7 * 8, 256, False)),  # 20 s ÷ 2.6 s a wave
        (7.5, 0.125, None, (8, 100, True)),
        (30, 0.5, None, (8, 24, True)),
        (30, 0.5, 200, (8, 200, False)),
        (0.001, 0.00001, None, (1000, 256, False)),  # once round the file
    ],
)
def test_a_measurement_is_sized_to_its_time(prefill, step, fixed, expected):
    size = size_for(requests(1000), 8, 20, fixed, prefill, step)
    assert (size.requests, size.max_tokens, size.shortened) == expected


def test_each_repeat_runs_the_next_prompts():
    size = run_of().workload.sizes[0]
    sent = ["".join(r.place for r in batch(requests(10), size, repeat)) for repeat in range(3)]
    assert sent == ["0123", "4567", "8901"]


def test_each_repeat_takes_its_settings_in_another_order():
    todo = [(r, k, streams) for r in range(3) for k in (1, 2, 4, 8) for streams in (1, 8)]
    order = shuffled(todo, "eagle")
    assert sorted(order) == todo
    assert [repeat for repeat, *_ in order] == [0] * 8 + [1] * 8 + [2] * 8
    assert len({tuple(trial[1:] for trial in order[i : i + 8]) for i in (0, 8, 16)}) == 3


def test_the_time_left_counts_measurements_and_engine_starts():
    running, waiting = arm("a", {4: [200]}), arm("b", {2: [], 4: []})
    # Two more like the one that took 5 s; then a start, and six at the expected 10 s.
    assert seconds_left(run_of(running, waiting), [running, waiting], 40) == 10 + 40 + 60


def test_the_amd_gpus_that_this_process_was_given_are_named(tmp_path):
    files = {
        "proc/cpuinfo": "model\t: 17\nmodel name\t: AMD EPYC 9654\n",
        "dev/dri/renderD129": "",
        "sys/class/drm/renderD129/device/product_name": "AMD Instinct MI250X\n",
    }
    for node, minor in enumerate([0, 128, 129]):
        properties = f"gfx_target_version 90010\ndrm_render_minor {minor}\n"
        files[f"sys/class/kfd/kfd/topology/nodes/{node}/properties"] = properties
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = hardware.describe(tmp_path)
    assert (found.cpu, found.gpus) == ("AMD EPYC 9654", ["AMD Instinct MI250X (gfx90a)"])


@pytest.mark.parametrize(
    ("settings", "secret"),
    [
        ({"engine": {"hf_token": "x"}}, True),
        ({"env": {"HTTPS_PROXY": "http://user:word@proxy"}}, True),
        ({"engine": {"long_prefill_token_threshold": 512}}, False),
    ],
)
def test_secrets_are_told_from_options_with_a_similar_name(settings, secret):
    config = Config.model_validate({"models": {"m": {"model": "a/b", **settings}}})
    assert holds_secret(config) == secret
