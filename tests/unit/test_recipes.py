import pytest

from draftgate.cli.main import main
from draftgate.config.load import load
from draftgate.drafters import recipes
from draftgate.drafters.check import survey
from tests.unit import mock_hub
from tests.unit.checkpoints import BODY, DFLASH, DSPARK, FC, TARGET, only, plan, said, write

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
    assert (text.count("speed-up"), text.count(" x MI3")) == (21, 9)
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
        (["Qwen/Qwen3-9B"], f"Did you mean '{QWEN}'?"),
        (["--yaml"], "needs one model"),
        (["gemma", "--yaml"], GEMMA),
    ],
)
def test_an_unknown_or_ambiguous_model_is_bad_usage(capsys, argv, words):
    assert main(["recipes", *argv]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("recipe", recipes.book().recipes, ids=lambda recipe: recipe.target)
def test_the_printed_config_loads_with_every_drafter_and_trusts_no_code(
    hub, tmp_path, capsys, recipe
):
    hub.files.clear()
    assert main(["recipes", recipe.target, "--yaml"]) == 0
    (tmp_path / "c.yaml").write_text(capsys.readouterr().out)
    config = load([], {}, tmp_path / "c.yaml").config
    model = config.models[recipe.target]
    assert [d.model for d in model.drafters.values()] == [d.model for d in recipe.drafters]
    assert model.env == recipe.env
    assert not any("trust_remote_code" in model.engine_options(name) for name in model.drafters)
    assert {finding.level for finding in survey(config).findings} == {"warning"}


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
