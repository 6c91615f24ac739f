import pytest

from draftgate.config.load import load
from draftgate.config.schema import Config, Model
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.plan import plan_drafter
from draftgate.drafters.resolved import resolve_config
from tests.unit.checkpoints import (
    ASSISTANT,
    BODY,
    DFLASH,
    DSPARK,
    EAGLE3,
    FC,
    GEMMA,
    MIMO,
    TARGET,
    WITH_MTP,
    as_if_installed,
    only,
    plan,
    plan_pair,
    speculators,
    write,
)

MTP = {"mtp.fc.weight": [1]}


@pytest.fixture
def folder(tmp_path_factory):
    """Unlike `tmp_path`, it does not hold the test's name, which vLLM 0.32 would read."""
    return tmp_path_factory.mktemp("pair")


@pytest.fixture
def target(folder):
    return write(folder / "target", TARGET, BODY)


def lengths(result):
    return result.speculation.default_length, result.speculation.candidates


@pytest.mark.parametrize(
    ("draft", "default", "candidates"),
    [
        (DFLASH, 15, (0, 3, 7, 11, 15)),
        (DFLASH | {"block_size": 4}, 3, (0, 1, 2, 3)),
        (DFLASH | {"block_size": 32}, 31, (0, 3, 7, 11, 15, 31)),
        (speculators("dflash", tokens=8, block_size=8), 7, (0, 1, 3, 5, 7)),
        (DSPARK, 7, (0, 1, 3, 5, 7)),
        (speculators("dspark", tokens=7, block_size=7), 6, (0, 1, 3, 5, 6)),
        (speculators("dspark", 7, block_size=7, sample_from_anchor=True), 7, (0, 1, 3, 5, 7)),
        (EAGLE3, 3, (0, 1, 2, 3, 5, 7)),
        (speculators("eagle3", tokens=4), 4, (0, 1, 2, 4, 5, 7)),
    ],
)
def test_lengths_come_from_the_checkpoint(folder, draft, default, candidates):
    assert lengths(plan_pair(folder, draft)) == (default, candidates)


@pytest.mark.parametrize(
    ("settings", "default", "candidates"),
    [
        ({}, 4, (0, 1, 2, 4, 8)),
        ({"num_speculative_tokens": 6}, 4, ()),
        ({"num_speculative_tokens": 6, "candidate_lengths": [0, 3]}, 3, (0, 3, 6)),
        ({"num_speculative_tokens": 0, "candidate_lengths": [9]}, 9, (0, 9)),
        ({"candidate_lengths": [1, 12]}, 1, (1, 12)),
        ({"num_speculative_tokens_per_batch_size": [[1, 4, 6], [5, 64, 0]]}, 6, (0, 6)),
    ],
)
def test_declared_lengths_win(target, settings, default, candidates):
    assert lengths(plan(target, {"method": "ngram", **settings})) == (default, candidates)


@pytest.mark.parametrize(("length", "fits"), [("auto", True), (2, True), (4, False), (6, True)])
def test_a_length_above_several_mtp_layers_must_be_their_multiple(folder, length, fits):
    target = write(folder, MIMO | {"num_nextn_predict_layers": 3}, MTP)
    result = plan(target, {"method": "mtp", "num_speculative_tokens": length})
    assert result.findings == () if fits else "Use 3 or 6" in only(result, "error")


def test_ngram_gets_a_window_only_when_it_has_none(target):
    bare = plan(target, {"method": "ngram"}).speculation
    assert bare.vllm_config == {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}
    assert not bare.learned
    half = plan(target, {"method": "ngram", "prompt_lookup_max": 1}).speculation
    assert half.vllm_config == {"method": "ngram", "prompt_lookup_max": 1}


def test_a_window_the_wrong_way_round_is_an_error(target):
    result = plan(target, {"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 3})
    assert "is 5, above prompt_lookup_max, 3" in only(result, "error")


def test_a_null_length_is_left_to_vllm_and_is_an_error_where_vllm_has_none(target, monkeypatch):
    as_if_installed(monkeypatch, "0.35.0")
    suffix = plan(target, {"method": "suffix", "num_speculative_tokens": None})
    assert (suffix.findings, suffix.speculation.length) == ((), None)
    ngram = plan(target, {"method": "ngram", "num_speculative_tokens": None})
    assert "no default length" in only(ngram, "error")
    assert ngram.speculation.vllm_config == {"method": "ngram"}


@pytest.mark.parametrize("method", [None, "mtp", "gemma4_mtp"])
def test_an_assistant_is_gemma4_mtp_to_us_and_mtp_to_vllm(folder, method):
    found = plan_pair(folder, ASSISTANT, target=GEMMA, method=method).speculation
    assert (found.method, found.vllm_config["method"]) == ("gemma4_mtp", "mtp")


def test_a_familys_old_name_for_mtp_is_mtp(folder):
    result = plan(write(folder, WITH_MTP, MTP), {"method": "qwen3_5_mtp"})
    assert (result.speculation.vllm_config, result.findings) == ({"method": "mtp"}, ())


def test_other_methods_and_keys_pass_through(target):
    drafter = {"method": "ngram_gpu", "prompt_lookup_max": 3}
    result = plan(target, drafter)
    assert (result.speculation.vllm_config, result.findings) == (drafter, ())
    mistyped = plan(target, {"method": "egale3"})
    assert "Did you mean 'eagle3'?" in only(mistyped, "error")
    assert mistyped.speculation.vllm_config == {"method": "egale3"}


def test_a_drafters_options_lie_over_the_models(target):
    drafter = {"method": "ngram", "engine": {"seed": 2}, "env": {"A": "2"}}
    result = plan(target, drafter, engine={"seed": 1, "dtype": "half"}, env={"A": "1", "B": "1"})
    assert (result.engine, result.env) == ({"seed": 2, "dtype": "half"}, {"A": "2", "B": "1"})


def test_none_has_nothing_to_run_or_say(target):
    result = plan_drafter("m", Model(model=target, engine={"seed": 1}), "none", CheckpointCache())
    assert (result.speculation, result.engine, result.findings) == (None, {"seed": 1}, ())


def test_a_method_without_its_checkpoint_is_an_error(folder):
    result = plan(write(folder / "Qwen3-8B-FP8", TARGET), {"method": "dspark"})
    assert "--spec-model" in only(result, "error")
    assert "deepseek-ai/dspark_qwen3_8b_block7" in only(result, "error")
    assert result.speculation is None


def test_dspark_inside_the_target_needs_no_checkpoint(folder):
    result = plan(write(folder, TARGET | {"dspark_block_size": 5}), {"method": "dspark"})
    assert (result.speculation.vllm_config, result.findings) == ({"method": "dspark"}, ())
    assert lengths(result) == (5, (0, 1, 2, 3, 4, 5))


@pytest.mark.parametrize("drafter", [{"subfolder": "eagle3"}, {"method": "eagle3"}])
def test_a_local_subfolder_becomes_a_path_that_every_vllm_takes(folder, target, drafter):
    draft = write(folder / "target" / "eagle3", EAGLE3, FC)
    result = plan(target, drafter)
    assert result.speculation.vllm_config == {"method": "eagle3", "model": draft}
    assert not result.errors


@pytest.mark.parametrize(
    ("version", "levels"), [("0.32.0+cpu", ["error"]), ("0.33.1", ["warning"]), ("0.35.0", [])]
)
def test_a_path_that_would_override_the_method_is_judged_by_the_engines_vllm(
    folder, target, version, levels
):
    info = folder / "site" / f"vllm-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    draft = write(folder / "DFlash-trials" / "small", TARGET, BODY)
    result = plan(target, {"model": draft}, env={"PYTHONPATH": str(folder / "site")})
    assert [finding.level for finding in result.findings] == levels


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("", "eagle3"),
        ("--drafter eagle3", "eagle3"),
        ('--speculative-config {"num_speculative_tokens":2}', "eagle3"),
        ("--drafter ngram", "ngram"),
        ("--drafter none", None),
        ("--config c.yaml", None),
    ],
)
def test_a_head_given_as_the_model_is_one_drafter_of_its_target(folder, target, flags, method):
    head = write(folder / "head", speculators("eagle3", verifier=target), FC)
    (file := folder / "c.yaml").write_text(f"models: {{m: {{model: {head}, drafter: none}}}}")
    loaded = load([], {}, file) if "c.yaml" in flags else load([head, *flags.split()], {})
    [served] = resolve_config(loaded.config).models.values()
    chosen = served.plans[served.model.drafter]
    assert (served.model.model, chosen.errors) == (target, ())
    assert (chosen.speculation and chosen.speculation.method) == method
    assert served.plans["eagle3"].speculation.vllm_config["model"] == head
    assert served.plans["none"].speculation is None


def test_a_drafter_in_place_is_named_after_its_checkpoints_method(folder, target):
    draft = {"model": write(folder / "draft", DSPARK, FC)}
    models = {
        "free": {"model": target, "drafter": draft},
        "taken": {"model": target, "drafter": draft, "drafters": {"dspark": draft}},
        "unread": {"model": target, "drafter": {"model": str(folder / "absent")}},
    }
    named = resolve_config(Config.model_validate({"models": models})).config.models
    assert {name: (model.drafter, [*model.drafters]) for name, model in named.items()} == {
        "free": ("dspark", ["dspark"]),
        "taken": ("drafter", ["dspark", "drafter"]),
        "unread": ("drafter", ["drafter"]),
    }


def test_a_drafter_in_a_pipeline_gets_a_warning_on_vllm_0_32(target):
    assert not plan(target, {"method": "ngram"}, engine={"pipeline_parallel_size": 1}).findings
    staged = plan(target, {"method": "ngram"}, engine={"pipeline_parallel_size": 2})
    assert "Model Runner V1" in only(staged, "warning")


@pytest.mark.parametrize("method", ["single_forward", "double_forward"])
def test_a_target_that_drafts_for_itself_keeps_vllms_length_unless_given_others(
    target, monkeypatch, method
):
    as_if_installed(monkeypatch, "0.36.0")
    left = plan(target, {"method": method})
    assert (left.errors, left.speculation.length, left.speculation.candidates) == ((), None, ())
    given = plan(target, {"method": method, "candidate_lengths": [3, 7]}).speculation
    assert (given.length, given.candidates) == ("auto", (3, 7))
