"""What each kind of vLLM plugin excuses, and what stays an error beside it."""

import json

import pytest

from draftgate.cli.main import main
from tests.unit.checkpoints import BODY, EAGLE3, FC, TARGET, as_if_installed, speculators, write

QUARK = (
    "[vllm.general_plugins]\nquark_online_quant = quark.online_quantization.vllm.plugin:register"
)
GENERAL = "[vllm.general_plugins]\nextra = extra:register"
PLATFORM = "[vllm.platform_plugins]\nextra = extra:register"
OTHERS = "".join(
    f"[vllm.{kind}]\nextra = extra:Extra\n"
    for kind in ("io_processor_plugins", "stat_logger_plugins", "endpoint_plugins")
)
HEAD = {"method": "eagle3", "model": "head"}

# Each with vLLM's words about it, and the plugins that could have made it right.
FAULTS = {
    "a misspelt flag": ({"engine": {"max_model_lenn": 5}}, "Did you mean", ()),
    "text for a number": ({"engine": {"seed": "x"}}, "takes a whole number", ()),
    "a misspelt key": ({"drafter": {"method": "ngram", "prompt_lookup_maks": 3}}, "no drafter", ()),
    "a refused key": (
        {"drafter": {"method": "ngram", "draft_lm_head_quantization": "fp8"}},
        "refuses this",
        (),
    ),
    "a new choice": ({"engine": {"dtype": "posit8"}}, "takes one of", (PLATFORM,)),
    "a new flag": ({"engine": {"wafer_count": 2}}, "has no option", (GENERAL, PLATFORM)),
    "a new method": ({"drafter": {"method": "oracle"}}, "has no method", (GENERAL, PLATFORM)),
    "a head it cannot load": (
        {"drafter": HEAD | {"model": "foreign"}},
        "cannot load eagle3 heads of gpt2 layers",
        (GENERAL, PLATFORM),
    ),
    "no hidden states": (
        {"model": "stateless", "drafter": HEAD},
        "gives no hidden states",
        (GENERAL, PLATFORM),
    ),
}


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    write(tmp_path / "target", TARGET, BODY)
    write(tmp_path / "stateless", TARGET | {"architectures": ["BloomForCausalLM"]}, BODY)
    write(tmp_path / "head", EAGLE3, FC)
    foreign = speculators("eagle3", verifier="target")
    foreign["transformer_layer_config"] = foreign["transformer_layer_config"] | {
        "model_type": "gpt2"
    }
    write(tmp_path / "foreign", foreign, FC)

    def run(entry_points, settings, version="0.36.0", **env):
        as_if_installed(monkeypatch, version)
        (info := tmp_path / "site/plugin-1.dist-info").mkdir(parents=True, exist_ok=True)
        (info / "entry_points.txt").write_text(entry_points)
        model = {"model": "target", "env": {"PYTHONPATH": str(info.parent), **env}, **settings}
        (tmp_path / "c.yaml").write_text(json.dumps({"models": {"m": model}}))
        return main(["check", "--config", "c.yaml"]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "plugin",
    ["", QUARK, OTHERS, GENERAL, PLATFORM],
    ids=["none", "quark", "others", "general", "platform"],
)
def test_a_plugin_excuses_only_what_it_could_have_added(check, plugin, fault):
    settings, words, excusing = FAULTS[fault]
    status, said = check(plugin, settings)
    assert words in said
    assert (status == 0) == (plugin in excusing)
    assert ("a plugin may add it (extra)" in said) == (plugin in excusing)


@pytest.mark.parametrize(("allowed", "status"), [("", 2), ("other", 2), ("other,extra", 0)])
def test_a_plugin_that_vllm_is_told_not_to_load_excuses_nothing(
    check, monkeypatch, allowed, status
):
    settings = FAULTS["a new flag"][0]
    assert check(GENERAL, settings, VLLM_PLUGINS=allowed)[0] == status
    monkeypatch.setenv("VLLM_PLUGINS", allowed)
    assert check(GENERAL, settings)[0] == status


def test_no_plugin_adds_a_method_to_a_vllm_whose_list_is_closed(check):
    assert check(GENERAL, FAULTS["a new method"][0], "0.32.0")[0] == 1


def test_a_misspelt_method_is_an_error_with_the_right_name(check):
    status, said = check(QUARK, {"drafter": HEAD | {"method": "eagel3"}})
    assert status == 1 and "Did you mean 'eagle3'?" in said
