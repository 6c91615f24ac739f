import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.unit.checkpoints import (
    ASSISTANT,
    BODY,
    DEPTH,
    DFLASH,
    DSPARK,
    EAGLE3,
    FC,
    GEMMA,
    HEAD,
    MIMO,
    TARGET,
    TEXT,
    WIDTH,
    WITH_MTP,
    header,
    only,
    plan,
    plan_pair,
    said,
    speculators,
    without,
    write,
)

TAPS = "eagle_aux_hidden_state_layer_ids"
HEADS = [
    ("eagle3", EAGLE3),
    ("eagle3", EAGLE3 | {"architectures": ["LlamaForCausalLM"]}),
    ("eagle3", EAGLE3 | {"hidden_size": 32, "target_hidden_size": WIDTH}),
    ("eagle3", speculators("eagle3")),
    ("dflash", DFLASH),
    ("dflash", speculators("dflash", block_size=8)),
    ("dspark", DSPARK),
    ("dspark", speculators("dspark", block_size=8)),
    ("gemma4_mtp", ASSISTANT),
]


@pytest.fixture
def folder(tmp_path_factory):
    """Unlike `tmp_path`, it does not hold the test's name, which vLLM 0.32 would read."""
    return tmp_path_factory.mktemp("pair")


@pytest.mark.parametrize(("method", "draft"), HEADS)
def test_each_format_is_recognised_and_fits_without_a_remark(folder, method, draft):
    result = plan_pair(folder, draft, target=GEMMA)
    assert (result.speculation.method, result.findings, result.checked) == (method, (), True)


@pytest.mark.parametrize(("method", "draft"), HEADS)
def test_another_width_is_an_error_with_both_values(folder, method, draft):
    result = plan_pair(folder, draft, target=GEMMA | {"text_config": TEXT | {"hidden_size": 96}})
    assert "width 64" in only(result, "error")
    assert "makes 96" in only(result, "error")
    assert result.speculation.method == method  # for --skip-check


@pytest.mark.parametrize("pair", tiny.FIVE.values(), ids=tiny.FIVE)
def test_the_pairs_that_run_on_vllm_pass(pair):
    drafter = without(pair.drafter(), "method") or pair.drafter()
    result = plan(str(tiny.checkpoint(pair.target)), drafter)
    assert (result.speculation.method, result.errors, result.checked) == (pair.method, (), True)


def test_the_head_that_is_too_wide_fails():
    result = plan(str(tiny.checkpoint("target")), {"model": str(tiny.checkpoint("wrong_width"))})
    assert "width 258" in only(result, "error")


def test_the_name_of_a_folder_does_not_decide_the_method(folder):
    draft = write(folder / "Qwen3-8B-eagle3", DFLASH, FC)
    result = plan(write(folder / "target", TARGET), {"model": draft})
    assert result.speculation.vllm_config == {"method": "dflash", "model": draft}


@pytest.mark.parametrize(
    ("tensor", "method"),
    [
        ("midlayer.hidden_norm.weight", "eagle3"),
        ("fc.weight", "eagle"),
        ("model.norm.weight", "draft_model"),
    ],
)
def test_tensor_names_decide_where_the_config_is_plain(folder, tensor, method):
    assert plan_pair(folder, HEAD, {tensor: [WIDTH]}).speculation.method == method


def test_a_plain_single_layer_without_weights_is_left_to_vllm(folder):
    result = plan_pair(folder, HEAD, None)
    assert "Set `method`" in only(result, "warning")
    assert "method" not in result.speculation.vllm_config
    assert not plan_pair(folder, HEAD, None, method="eagle3").errors


@pytest.mark.parametrize(
    ("method", "draft", "true"),
    [
        ("eagle3", DFLASH, "dflash"),
        ("dflash", DSPARK, "dspark"),
        ("eagle", EAGLE3, "eagle3"),
        ("mtp", EAGLE3, "eagle3"),
        ("draft_model", ASSISTANT, "gemma4_mtp"),
        ("draft_model", WITH_MTP, "mtp"),
        ("dspark", TARGET, "draft_model"),
    ],
)
def test_a_method_that_contradicts_the_checkpoint_is_an_error(folder, method, draft, true):
    message = only(plan_pair(folder, draft, method=method), "error")
    assert f"the method is {method}," in message
    assert f"`method: {true}`" in message


@pytest.mark.parametrize(
    ("draft", "fits"),
    [
        # vLLM counts the embeddings as 0, and adds 1 to `target_layer_ids`.
        (EAGLE3 | {TAPS: [0, 5, DEPTH]}, True),
        (EAGLE3 | {TAPS: [0, 5, DEPTH + 1]}, False),
        (EAGLE3 | {TAPS: [-1, 5, 9]}, False),
        (DSPARK | {"target_layer_ids": [1, 5, DEPTH - 1]}, True),
        (DSPARK | {"target_layer_ids": [1, 5, DEPTH]}, False),
        (DFLASH | {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [1, 5, 12]}}, False),
        (speculators("dflash", aux_hidden_state_layer_ids=[1, 5, DEPTH]), True),
    ],
)
def test_taps_must_be_layers_of_the_target(folder, draft, fits):
    result = plan_pair(folder, draft)
    assert result.findings == () if fits else "has 12 layers" in only(result, "error")


def test_a_repeated_tap_is_an_error(folder):
    assert "2 states for 3" in only(plan_pair(folder, EAGLE3 | {TAPS: [2, 2, 9]}), "error")


def test_taps_must_fill_fc(folder):
    message = only(plan_pair(folder, DFLASH, {"fc.weight": [WIDTH, 5 * WIDTH]}), "error")
    assert "takes 320" in message
    assert "give 192" in message


def test_a_packed_fc_is_not_judged_by_its_shape(folder):
    draft = write(folder / "draft", DFLASH, {"fc.weight": [WIDTH, 3 * WIDTH // 2]}, dtype="U8")
    assert "packed" in only(plan(write(folder / "target", TARGET), {"model": draft}), "warning")


def test_guessed_taps_that_collide_are_an_error(folder):
    result = plan_pair(folder, without(EAGLE3, TAPS), target=TARGET | {"num_hidden_layers": 6})
    assert "[2, 3, 3]" in only(result, "error")


@pytest.mark.parametrize(
    ("draft", "settings", "words"),
    [
        (without(EAGLE3, TAPS), {}, "guess layers [2, 6, 9]"),
        (without(EAGLE3, TAPS) | {"eagle_config": {TAPS: [1, 5, 8]}}, {}, "top level"),
        (EAGLE3 | {TAPS: [9, 5, 2]}, {}, "ascending"),
        (EAGLE3, {"tensors": None}, "weights were not inspected"),
        (EAGLE3 | {"max_position_embeddings": 2048}, {}, "2048 tokens, and the target's is 8192"),
        (EAGLE3, {"engine": {"max_model_len": "16K"}}, "the target's is 16384"),
        (EAGLE3 | {"vocab_size": 1024}, {}, "1024 tokens of vocabulary"),
        (
            EAGLE3,
            {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2},
            "lossy",
        ),
        (speculators("eagle3", verifier="org/Target-Instruct"), {}, "for org/Target-Instruct"),
        (DFLASH, {"num_speculative_tokens": 16}, "16 is beyond the 15"),
        (DSPARK, {"candidate_lengths": [0, 3, 11]}, "11 is beyond the 7"),
        (DFLASH | {"num_target_layers": 10}, {}, "a target with 10 layers"),
        (without(DSPARK, "mask_token_id"), {}, "no mask_token_id"),
        (EAGLE3 | {"hidden_size": "64"}, {}, "no whole number for hidden_size"),
        (ASSISTANT, {"target": GEMMA, "tensors": None}, "weights were not inspected"),
        (ASSISTANT, {"target": GEMMA, "tensors": {"pre_projection.qweight": [1]}}, "quantised"),
    ],
)
def test_a_doubt_is_a_warning(folder, draft, settings, words):
    assert words in only(plan_pair(folder, draft, lookup=False, **settings), "warning")


def test_a_short_context_is_fine_when_the_engine_serves_no_more(folder):
    short = EAGLE3 | {"max_position_embeddings": 2048}
    assert plan_pair(folder, short, engine={"max_model_len": "2k"}).findings == ()


def test_overrides_of_the_targets_config_count(folder):
    engine = {"hf_overrides": {"num_hidden_layers": 8}}
    assert "has 8 layers" in only(plan_pair(folder, EAGLE3, engine=engine), "error")


def test_an_assistant_needs_a_gemma_target(folder):
    assert "is qwen3" in only(plan_pair(folder, ASSISTANT), "error")


def test_a_drafter_given_as_the_target_is_an_error(folder):
    result = plan_pair(folder, TARGET, BODY, target=DFLASH)
    assert "not a model to serve" in only(result, "error")
    assert result.errors[0].place == "models.m.model"


def test_a_draft_model_needs_the_vocabulary_but_not_the_width(folder):
    small = TARGET | {"hidden_size": 16}
    assert plan_pair(folder, small, BODY).findings == ()
    other = small | {"vocab_size": 999}
    assert "999 tokens" in only(plan_pair(folder, other, BODY), "error")
    assert plan_pair(folder, other, BODY, use_heterogeneous_vocab=True).findings == ()


@pytest.mark.parametrize(
    ("config", "tensor"),
    [
        (WITH_MTP, "mtp.fc.weight"),
        (MIMO | {"num_nextn_predict_layers": 1}, "model.mtp_layers.0.input_proj.weight"),
        (MIMO | {"num_nextn_predict_layers": 1}, "model.layers.12.enorm.weight"),
        (TARGET | {"model_type": "qwen3_next"}, "mtp.norm.weight"),
    ],
)
def test_native_mtp_needs_its_tensors(folder, config, tensor):
    assert plan(write(folder, config, BODY | {tensor: [1]}), {"method": "mtp"}).findings == ()
    stripped = write(folder, config, BODY | {"visual.encoder.layers.26.weight": [1]})
    assert "no MTP tensors" in only(plan(stripped, {"method": "mtp"}), "error")


@pytest.mark.parametrize("config", [TARGET, TARGET | {"num_nextn_predict_layers": 0}])
def test_native_mtp_needs_layers_in_the_config(folder, config):
    assert "has 0" in only(plan(write(folder, config), {"method": "mtp"}), "error")


def test_a_stale_index_does_not_vouch_for_mtp_tensors(folder):
    target = write(folder, WITH_MTP)
    index = {"weight_map": {"lm_head.weight": "1.safetensors", "mtp.fc.weight": "2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "1.safetensors").write_bytes(header(BODY))
    assert "has no 2.safetensors" in only(plan(target, {"method": "mtp"}), "warning")
    (folder / "2.safetensors").write_bytes(header(BODY))
    assert "no MTP tensors" in only(plan(target, {"method": "mtp"}), "error")
    (folder / "2.safetensors").write_bytes(header({"mtp.fc.weight": [1]}))
    assert plan(target, {"method": "mtp"}).findings == ()


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config.json", b'{\n"hidden_size": 64,,}', "line 2"),
        ("config.json", b"[]", "broken JSON"),
        ("config.json", b"", "broken JSON"),
        ("config.json", b"[" * 5000, "broken JSON"),
        ("config.json", b'{"\xe9": 1}', "broken JSON"),
        ("config.json", None, "has no config.json"),
        ("config.json", json.dumps(EAGLE3).encode("utf-8-sig"), "byte-order mark"),
        ("config.json", json.dumps(EAGLE3).encode("utf-16"), "byte-order mark"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("model.safetensors", header(FC)[:-5], "cut short"),
        ("model.safetensors", b"", "cut short"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_file_is_a_warning_that_names_the_damage(folder, file, content, words):
    draft = write(folder / "draft", EAGLE3, FC)
    (folder / "draft" / file).unlink()
    if content is not None:
        (folder / "draft" / file).write_bytes(content)
    result = plan(write(folder / "target", TARGET), {"model": draft, "method": "eagle3"})
    assert words in only(result, "warning")
    assert result.speculation.vllm_config == {"method": "eagle3", "model": draft}


def test_a_checkpoints_code_is_not_run_even_when_the_engine_may(folder):
    write(folder / "draft", DFLASH)
    (folder / "draft" / "dflash.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert plan_pair(folder, DFLASH, engine={"trust_remote_code": True}).findings == ()
    assert not (folder / "ran").exists()


def test_a_checkpoints_text_reaches_the_terminal_without_control_codes(folder):
    result = plan_pair(folder, speculators("eagle3", verifier="a\x1b[2J\nb"))
    assert r"a\x1b[2J\nb" in said(result, "warning")[0]


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*TEXT]), inner),
    max_leaves=4,
)


def spoil(data, config):
    key = data.draw(st.sampled_from(list(config)))
    deeper = isinstance(config[key], dict) and data.draw(st.booleans())
    return config | {key: spoil(data, config[key]) if deeper else data.draw(JUNK)}


@settings(max_examples=150)
@given(data=st.data())
def test_any_value_in_a_config_still_gives_usable_lengths(folder, data):
    draft = spoil(data, data.draw(st.sampled_from([WITH_MTP, *(draft for _, draft in HEADS)])))
    found = plan_pair(folder, draft, target=spoil(data, GEMMA)).speculation
    assert found.candidates[0] == 0
    assert len(found.candidates) <= 6
    assert found.default_length in found.candidates[1:]


def test_a_dflash_with_no_taps_cannot_load_unless_it_has_three_layers(folder):
    untapped = DFLASH | {"dflash_config": {"mask_token_id": 900}}
    assert "sizes `fc` for 1" in only(plan_pair(folder, untapped), "error")
    assert "will guess" in only(plan_pair(folder, untapped | {"num_hidden_layers": 3}), "warning")


def test_num_target_layers_may_count_the_taps(folder):
    assert plan_pair(folder, DSPARK | {"num_target_layers": 3}).findings == ()


def test_mimo_v2_takes_any_length(folder):
    config = TARGET | {"architectures": ["MiMoV2ForCausalLM"], "num_nextn_predict_layers": 3}
    target = write(folder, config, BODY | {"model.mtp.layers.0.weight": [1, 1]})
    assert plan(target, {"method": "mtp", "num_speculative_tokens": 4}).errors == ()


def test_another_familys_mtp_head_is_a_doubt():
    head = {"method": "mtp", "model": str(tiny.checkpoint("mtp_target"))}
    assert "qwen2 and qwen3" in said(plan(str(tiny.checkpoint("target")), head), "warning")[0]
