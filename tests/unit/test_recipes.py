import json

import pytest
import yaml

from draftgate.cli.main import main
from draftgate.config.load import load
from draftgate.drafters.recipes import catalog, origin
from draftgate.drafters.resolved import resolve_config
from scripts.vllm_recipes import recipes_in
from tests.unit import mock_hub
from tests.unit.checkpoints import (
    BODY,
    DFLASH,
    DSPARK,
    FC,
    TARGET,
    as_if_installed,
    only,
    plan,
    said,
    write,
)

QWEN, GEMMA = "Qwen/Qwen3-8B", "google/gemma-4-31B-it"
SPARK = "deepseek-ai/dspark_qwen3_8b_block7"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with mock_hub.serving(monkeypatch, tmp_path / "home") as served:
        served.publish(QWEN, TARGET, BODY)
        served.publish(SPARK, DSPARK, FC)
        yield served


def test_the_list_has_21_pairings_of_9_targets_and_their_credit(capsys):
    assert main(["recipes"]) == 0
    text = capsys.readouterr().out
    assert (text.count("x at the best"), text.count(" x MI3")) == (21, 9)
    assert "AMD and Embedded LLM" in " ".join(text.split())
    assert "VLLM_ROCM_USE_AITER=1" in text


@pytest.mark.parametrize("words", [QWEN, "qwen3-8b", " QWEN/qwen3-8b/"])
def test_one_model_is_found_however_it_is_typed(capsys, words):
    assert main(["recipes", words]) == 0
    text = capsys.readouterr().out
    assert text.count("speed-up") == 3
    assert SPARK in text
    assert "0.44-1.18x" in text  # the losses are shown too


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["Qwen/Qwn3-8B"], f"Did you mean '{QWEN}'?"),
        (["--yaml"], "needs one model"),
        (["gemma", "--yaml"], GEMMA),
    ],
)
def test_an_unknown_or_ambiguous_model_is_bad_usage(capsys, argv, words):
    assert main(["recipes", *argv]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("recipe", catalog.every(), ids=lambda recipe: recipe.target)
def test_the_printed_config_loads_with_every_drafter_and_trusts_no_code(
    hub, tmp_path, capsys, monkeypatch, recipe
):
    as_if_installed(monkeypatch, "0.32.0" if recipe.is_measured else "0.35.0")
    hub.files.clear()
    assert main(["recipes", recipe.target, "--yaml"]) == 0
    (tmp_path / "c.yaml").write_text(capsys.readouterr().out)
    config = load([], {}, tmp_path / "c.yaml").config
    model = config.models[recipe.target]
    assert [d.model for d in model.drafters.values()] == [d.model for d in recipe.drafters]
    assert model.env == recipe.env
    assert not any("trust_remote_code" in model.engine_options(name) for name in model.drafters)
    findings = resolve_config(config).findings
    assert {finding.level for finding in findings} == {"warning"}, findings


def test_a_method_alone_takes_the_checkpoint_from_the_recipe_and_says_so():
    result = plan(QWEN, {"method": "dspark"})
    assert f"taking the draft checkpoint {SPARK} from the recipe" in only(result, "note")
    assert result.speculation.vllm_config == {"method": "dspark", "model": SPARK}
    assert (result.engine, result.env, result.checked) == ({}, {}, True)


def test_a_snapshot_in_the_hubs_cache_has_its_repositorys_recipe(tmp_path):
    target = write(tmp_path / "models--Qwen--Qwen3-8B" / "snapshots" / "abc", TARGET)
    assert plan(target, {"method": "dspark"}).speculation.vllm_config["model"] == SPARK


def test_of_the_recipes_options_only_the_backends_are_applied_and_named():
    result = plan(GEMMA, {"method": "dflash"})
    assert result.engine == {"attention_backend": "triton_attn"}
    assert result.speculation.vllm_config["attention_backend"] == "triton_attn"
    assert said(result, "note")[0].count("attention_backend=triton_attn") == 2


@pytest.mark.parametrize(
    "engine", [{"attention_backend": "flash_attn"}, {"attention_config": {"backend": "flash_attn"}}]
)
def test_the_operators_backends_beat_the_recipes(engine):
    result = plan(GEMMA, {"method": "dflash", "attention_backend": "auto"}, engine=engine)
    assert (result.engine, result.speculation.vllm_config["attention_backend"]) == (engine, "auto")


def test_mtp_on_gemma_means_its_assistant():
    found = plan(GEMMA, {"method": "mtp"}).speculation
    assert found.method == "gemma4_mtp"
    assert found.vllm_config == {"method": "mtp", "model": f"{GEMMA}-assistant"}


def test_a_drafter_that_is_whole_takes_nothing_from_the_recipe():
    assert plan("Qwen/Qwen3.6-35B-A3B", {"method": "mtp"}).speculation.vllm_config == {
        "method": "mtp"
    }
    assert plan(GEMMA, {"method": "dflash", "model": "z-lab/gemma-4-31B-it-DFlash"}).engine == {}


def test_a_method_that_the_recipe_lacks_lists_those_it_has():
    result = plan("Qwen/Qwen3.5-27B", {"method": "eagle3"})
    assert "has mtp, dflash" in said(result, "error")[0]


def test_a_checkpoint_published_for_another_target_of_the_same_width_is_a_warning(hub):
    hub.publish("Qwen/Qwen3.6-27B", TARGET)
    hub.publish("z-lab/Qwen3.5-27B-DFlash", DFLASH, FC)
    result = plan("Qwen/Qwen3.6-27B", {"model": "z-lab/Qwen3.5-27B-DFlash"})
    assert "trained for Qwen/Qwen3.5-27B" in only(result, "warning")


def test_a_mismatch_points_to_the_targets_recipe(hub):
    hub.publish("org/narrow", DFLASH | {"hidden_size": 48}, FC)
    assert f"`draftgate recipes {QWEN}`" in only(plan(QWEN, {"model": "org/narrow"}), "error")


@pytest.mark.parametrize(
    "target", ["Qwen/Qwen3-32B", "openai/gpt-oss-120b", "meta-llama/Llama-3.3-70B-Instruct"]
)
def test_vllms_recipes_answer_and_say_that_they_have_no_figures(capsys, target):
    assert main(["recipes", target]) == 0
    text, head = capsys.readouterr().out, catalog.for_target(target).drafter("eagle3").model
    assert head in text and "none published" in text and "source of vLLM 0.35" in text
    assert plan(target, {"method": "eagle3"}).speculation.vllm_config["model"] == head


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("RedHatAI/Qwen3-32B-FP8-dynamic", "Qwen/Qwen3-32B"),
        ("me/qwen3-8b-legal-sft", QWEN),
        ("me/Qwen3-80B", None),
        ("zai-org/GLM-5.9", None),
    ],
)
def test_a_copy_is_known_by_its_name(source, target):
    assert getattr(origin.origin(source), "target", None) == target


def test_a_fine_tune_is_known_by_its_card_and_any_other_model_is_sent_to_train(tmp_path, capsys):
    folder = write(tmp_path / "lawyer", TARGET)
    assert main(["recipes", str(folder)]) == 2 and "draftgate train" in capsys.readouterr().err
    assert "draftgate train" in said(plan(folder, {"method": "dspark"}), "error")[0]
    card = f"---\r\nbase_model:\r\n- {QWEN}\r\n---\r\n# Lawyer"
    (tmp_path / "lawyer/README.md").write_bytes(card.encode("utf-8-sig"))
    assert main(["recipes", str(folder)]) == 0 and SPARK in capsys.readouterr().out
    assert SPARK in said(plan(folder, {"method": "dspark"}), "error")[0]


def test_the_script_takes_amds_options_and_nothing_that_changes_the_output():
    keys = {"model": "a/head-eagle3", "num_speculative_tokens": 3, "synthetic_acceptance_length": 2}
    source = {
        "model": {"model_id": "a/b", "base_args": ["--trust-remote-code", "--port", 1]},
        "variants": {"fp8": {"model_id": "a/b-FP8"}},
        "features": {"spec_decoding": {"args": ["--speculative-config", json.dumps(keys)]}},
        "hardware_overrides": {"amd": {"extra_args": ["--block-size", 1], "extra_env": {"A": 1}}},
    }
    [recipe] = map(catalog.Recipe.model_validate, recipes_in(source))
    assert (recipe.copies, recipe.engine, recipe.env) == (
        ("a/b-FP8",),
        {"block_size": 1},
        {"A": "1"},
    )
    assert recipe.withheld == {"trust_remote_code": True}
    assert recipe.drafters == (catalog.Published(method="eagle3", model="a/head-eagle3", length=3),)


def test_a_recipe_for_another_model_says_so_and_a_copy_stays_the_model_to_serve(capsys):
    assert main(["recipes", "deepseek-ai/DeepSeek-V3", "--yaml"]) == 0
    assert "no recipe for deepseek-ai/DeepSeek-V3 itself" in capsys.readouterr().err
    assert main(["recipes", "zai-org/GLM-4.7-FP8", "--yaml"]) == 0
    out, err = capsys.readouterr()
    assert "try --drafter mtp" in err
    assert yaml.safe_load(out)["models"]["zai-org/GLM-4.7-FP8"]["model"] == "zai-org/GLM-4.7-FP8"


def test_no_pairing_of_vllms_is_hidden_by_a_recipe_with_figures():
    for theirs in catalog.vllms_book().recipes:
        ours = catalog.for_target(theirs.target)
        assert all(ours.drafter(drafter.method) for drafter in theirs.drafters)
