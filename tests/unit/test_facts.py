"""Command lines and pairs, judged by the facts of a vLLM that is, or is not, installed."""

import json
import shlex

import pytest

from draftgate.cli import arguments
from draftgate.cli.main import main
from draftgate.config.flags.names import all_options
from draftgate.config.flags.refused import REFUSED
from draftgate.config.load import load
from draftgate.config.vllm import facts
from tests.unit.checkpoints import (
    BODY,
    EAGLE3,
    FC,
    TARGET,
    WITH_MTP,
    as_if_installed,
    header,
    only,
    plan,
    write,
)

NEWEST = facts.known()[-1]
SWITCHES = [n for n, option in NEWEST.options.items() if option.values == "0" and n not in REFUSED]


@pytest.fixture(autouse=True)
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "target", TARGET, BODY)
    write(tmp_path / "head", EAGLE3, FC)


@pytest.fixture
def install(monkeypatch):
    return lambda version: as_if_installed(monkeypatch, version)


@pytest.fixture
def check(capsys):
    def run(line):
        status = main(["check", *shlex.split(line)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("version", "words"),
    [
        (None, "vLLM 0.36, the newest supported, since none is installed"),
        ("0.32.1+rocm72", "vLLM 0.32.1+rocm72, as installed"),
        ("0.33.0", "vLLM 0.35, the nearest known to the installed 0.33.0"),
        ("0.35.1.dev7", "vLLM 0.35, the nearest known to the installed 0.35.1.dev7"),
        ("1.2.0", "vLLM 0.36, the nearest known to the installed 1.2.0"),
    ],
)
def test_the_check_says_which_vllm_it_judged_by(install, check, version, words):
    install(version)
    assert f"Judged by {words}." in check("target")[1]


def test_any_switch_may_stand_before_the_model():
    for switch in SWITCHES:
        rest = ["--nnodes", "2", "--node-rank", "1"] if switch == "headless" else ["--seed", "1"]
        assert list(load([f"--{switch}", "org/m", *rest], {}).config.models) == ["org/m"], switch


@pytest.mark.parametrize(
    ("short", "whole"),
    [
        ("--served-model x", "--served-model-name x"),
        ("--por=9 --max-model-l 64", "--port 9 --max-model-len 64"),
        ("--spec-mod head --spec-tok 2", "--spec-model head --spec-tokens 2"),
        ("--api-k 007", "--api-key 007"),
        ("--stall-time 5 --per-request-len", "--stall-timeout 5 --per-request-length"),
        ("--no-enable-prefix-cach", "--disable-prefix-caching"),
        ("--device-memory-utilization 0.5", "--gpu-memory-utilization 0.5"),
    ],
)
def test_an_abbreviation_means_its_option(short, whole):
    assert load(["target", *short.split()], {}) == load(["target", *whole.split()], {})


def test_a_commands_own_flag_may_be_cut_short_too():
    parser = arguments.parser("tune", "")
    parser.add_argument("--repeats")
    args, loaded = arguments.parse(parser, ["target", "--repe", "4", "--rev", "1.10"])
    assert (args.repeats, loaded.config.models["target"].engine) == ("4", {"revision": "1.10"})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("target --max-modle-len 64", "no option --max-modle-len. Did you mean --max-model-len?"),
        ("--enforce-eagr target", "Did you mean --enforce-eager?"),
        ("target --stall-timout 5", "Did you mean --stall-timeout?"),
        ("target --max-num 4", "--max-num could be --max-num-"),
        ("target --dtype fp16", "--dtype takes one of auto, bfloat16"),
        ("target --seed", "--seed needs a value"),
        ("target --seed x", "--seed takes a whole number"),
        ("target --disable-cascade-attn", "Remove it, or use vLLM 0.32"),
        ("target --drafter ngram -sc.prompt_lookup_maks 3", "Did you mean 'prompt_lookup_max'?"),
    ],
)
def test_a_slip_ends_the_command_at_once(install, check, line, words):
    install("0.35.0")
    status, said = check(line)
    assert status == 2 and words in said


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("engine: {max_modle_len: 1}", "engine: vLLM 0.35 has no option 'max_modle_len'. Did"),
        ("drafter: {method: ngram, engine: {sede: 1}}", "Did you mean 'seed'?"),
        ("drafters: {d: {method: ngram, max_num_seqs: 1}}", "move it under `engine:`"),
        ("engine: {served_model: x}", "the model's key is its name"),
    ],
)
def test_a_slip_in_a_file_is_given_with_its_line(install, check, tmp_path, entry, words):
    install("0.35.0")
    (tmp_path / "c.yaml").write_text(f"models:\n  m:\n    model: target\n    {entry}\n")
    status, said = check("--config c.yaml")
    assert status == 2 and "c.yaml, line 4: models.m." in said and words in said


def test_a_newer_vllm_gets_what_we_do_not_know_with_a_warning(install, check):
    install("0.99.0")
    line = "--brand-new target --spec-model head -sc.novel_key 1 --spec-tokens 2"
    status, said = check(line)
    assert status == 0 and "eagle3: unchecked" in said and "0 errors, 2 warnings" in said
    [model] = load(shlex.split(line), {}).config.models.values()
    assert model.engine == {"brand_new": True}


def test_heads_that_cannot_be_split_are_named_with_no_drafter_too(check):
    status, said = check("target -tp 7 --hf-overrides.num_attention_heads 4")
    assert status == 1 and "cannot be split over 7" in said


def test_a_drafter_for_another_version_fails_alone(install, check, tmp_path):
    install("0.32.0")
    drafters = {"now": {"method": "ngram"}, "later": {"model": "head", "fly_window_size": 1}}
    (tmp_path / "c.yaml").write_text(
        json.dumps({"models": {"m": {"model": "target", "drafters": drafters}}})
    )
    status, said = check("--config c.yaml")
    assert status == 1 and "now (selected): fits" in said and "later: fails" in said


def test_every_refused_option_is_one_of_vllms():
    assert REFUSED.keys() - all_options().keys() <= {"grpc_port"}


def test_dfly_takes_its_block_from_the_target(install, tmp_path):
    install("0.35.0")
    target = write(tmp_path / "hy", {"model_type": "hy_v4", "dfly_block_size": 5}, BODY)
    found = plan(target, {"method": "dfly"})
    assert (found.findings, found.checked) == ((), True)
    assert (found.speculation.default_length, found.speculation.candidates) == (4, (0, 1, 2, 3, 4))
    assert "beyond the 4" in only(
        plan(target, {"method": "dfly", "num_speculative_tokens": 5}), "warning"
    )
    assert "no DFly code" in only(plan("target", {"method": "dfly"}), "warning")


LINEAR = {"quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"]}}}


@pytest.mark.parametrize(
    ("quantisation", "dtype", "warns"),
    [
        (LINEAR | {"ignore": ["lm_head"]}, "BF16", True),
        (LINEAR | {"ignore": ["re:^mtp.*"]}, "BF16", False),
        (LINEAR | {"ignore": ["mtp", "mtp*"]}, "BF16", True),
        (LINEAR | {"ignore": ["re:("]}, "BF16", True),
        (LINEAR | {"config_groups": {"g": {"targets": [r"re:model\.layers.*"]}}}, "BF16", False),
        ({"quant_method": "fp8", "modules_to_not_convert": ["mtp.fc"]}, "BF16", True),
        ({"quant_method": "fp8", "modules_to_not_convert": ["mtp"]}, "BF16", False),
        ({"quant_method": "fp8"}, "F8_E4M3", False),
        ({"quant_method": "quark", "exclude": ["mtp.*"]}, "BF16", False),
        ({"quant_method": "gptq"}, "BF16", False),
    ],
)
def test_mtp_layers_that_the_quantiser_skipped_unsaid_are_a_warning(
    tmp_path, quantisation, dtype, warns
):
    target = write(tmp_path / "q", WITH_MTP | {"quantization_config": quantisation})
    names = ("model.layers.0.mlp.down_proj.weight_scale", "mtp.layers.0.mlp.down_proj.weight")
    (tmp_path / "q/model.safetensors").write_bytes(header(dict.fromkeys(names, (1, 1)), dtype))
    found = plan(target, {"method": "mtp"})
    assert "loads them as quantised" in only(found, "warning") if warns else not found.findings


def test_modelopts_own_file_and_fused_experts_are_read(tmp_path):
    target = write(tmp_path / "q", WITH_MTP)
    (tmp_path / "q/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    names = ("model.layers.0.mlp.experts.down_proj_scale", "mtp.layers.0.mlp.experts.down_proj")
    (tmp_path / "q/model.safetensors").write_bytes(header(dict.fromkeys(names, (1, 1)), "BF16"))
    assert "loads them as quantised" in only(plan(target, {"method": "mtp"}), "warning")
