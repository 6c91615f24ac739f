"""ROCm's attention backends: which fit, what `check` advises, and what `tune` compares."""

import json
import re
import shlex

import pytest
import yaml

from draftgate.cli import tune
from draftgate.cli.main import main
from draftgate.host import hardware, installed
from draftgate.tuning.results import Recommendation
from tests.unit.checkpoints import (
    BODY,
    DFLASH,
    EAGLE3,
    FC,
    TARGET,
    as_if_installed,
    only,
    plan,
    plan_pair,
    said,
    write,
)

FA, UNIFIED, TRITON = "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"
HEADS = {"head_dim": 128}
NGRAM = {"method": "ngram"}


@pytest.fixture(autouse=True)
def rocm(monkeypatch):
    as_if_installed(monkeypatch, "0.36.0+rocm")
    monkeypatch.setattr(installed, "is_rocm_build", lambda: True)
    monkeypatch.setattr(installed, "version", lambda _: "1")
    monkeypatch.setattr(hardware, "amd_architecture", lambda: None)
    monkeypatch.delenv("VLLM_ROCM_USE_AITER", raising=False)


def offered(folder, config=None, **settings):
    target = write(folder / "target", TARGET | HEADS | (config or {}), BODY)
    return [each.target for each in plan(target, NGRAM, **settings).other_backends]


@pytest.mark.parametrize(
    ("config", "engine", "expected"),
    [
        ({}, {}, [FA, UNIFIED, TRITON]),
        ({"head_dim": None, "num_attention_heads": 1}, {}, [FA, UNIFIED, TRITON]),
        ({"head_dim": 96}, {}, [UNIFIED, TRITON]),
        ({}, {"dtype": "float32"}, [TRITON]),
        ({}, {"kv_cache_dtype": "fp8"}, [FA, UNIFIED, TRITON]),
        ({}, {"kv_cache_dtype": "int8_per_token_head"}, []),
        # vLLM's own default is then the unified one.
        ({"model_type": "gpt_oss"}, {}, [FA, TRITON]),
        ({}, {"kv_transfer_config": {"kv_connector": "X"}}, [FA, TRITON]),
        ({"model_type": "gemma3"}, {}, []),
        ({"model_type": "gemma3"}, {"language_model_only": True}, [FA, UNIFIED, TRITON]),
        ({"global_head_dim": 512}, {}, []),
        ({"kv_lora_rank": 512}, {}, ["ROCM_AITER_MLA", "ROCM_AITER_TRITON_MLA"]),
        ({"kv_lora_rank": 512, "index_topk": 2048}, {}, []),
        ({"head_dim": None}, {}, []),
        ({}, {"attention_backend": "auto"}, []),
        ({}, {"attention_config": {"backend": TRITON}}, []),
        ({}, {"attention_config": '{"backend": "TRITON_ATTN"}'}, []),
    ],
)
def test_only_backends_that_fit_are_offered(tmp_path, config, engine, expected):
    assert offered(tmp_path, config, engine=engine) == expected


def test_the_variable_for_aiter_changes_the_default(tmp_path):
    found = offered(tmp_path, {"kv_lora_rank": 512}, env={"VLLM_ROCM_USE_AITER": "1"})
    assert found == ["TRITON_MLA", "ROCM_AITER_TRITON_MLA"]


def test_the_gpu_and_the_install_decide_too(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "amd_architecture", lambda: "gfx1100")
    assert offered(tmp_path) == [UNIFIED, TRITON]
    monkeypatch.setattr(installed, "version", lambda _: "")
    assert offered(tmp_path) == [TRITON]
    monkeypatch.setattr(installed, "is_rocm_build", lambda: False)
    assert offered(tmp_path) == []


@pytest.mark.parametrize(
    ("draft", "expected"),
    [(EAGLE3, [FA, UNIFIED, TRITON]), (DFLASH, [FA, FA, TRITON])],
    ids=["step by step", "a block, which the unified backend cannot attend within"],
)
def test_a_draft_gets_the_same_backend_if_it_fits(tmp_path, draft, expected):
    found = plan_pair(tmp_path, draft | HEADS, target=TARGET | HEADS).other_backends
    assert [each.draft for each in found] == expected


def test_the_favoured_backend_is_advised_only_where_it_fits(tmp_path):
    odd = {"head_dim": 96}
    (note,) = said(plan_pair(tmp_path, EAGLE3 | odd, target=TARGET | odd), "note")
    assert FA not in note and f"compares the default with {UNIFIED}, {TRITON}." in note


@pytest.mark.parametrize(
    ("config", "engine", "remedy"),
    [
        ({"global_head_dim": 512}, {"attention_backend": FA}, f"{UNIFIED}, {TRITON}."),
        ({"model_type": "gemma3"}, {"attention_config": {"backend": FA.lower()}}, f"{TRITON}."),
    ],
)
def test_a_named_backend_that_does_not_fit_gets_a_warning(tmp_path, config, engine, remedy):
    target = write(tmp_path, TARGET | HEADS | config, BODY)
    assert only(plan(target, NGRAM, engine=engine), "warning").endswith(f"Name one of {remedy}")
    assert plan(target, NGRAM, engine={"attention_backend": TRITON}).findings == ()


def test_a_block_drafter_needs_a_backend_of_its_own(tmp_path):
    def planned(**keys):
        engine = {"attention_backend": FA}
        return plan_pair(tmp_path, DFLASH | HEADS, target=TARGET | HEADS, engine=engine, **keys)

    assert f"--speculative-config.attention_backend {FA}" in only(planned(), "note")
    assert "does not seem to fit the draft" in only(planned(attention_backend=UNIFIED), "warning")
    assert planned(attention_backend=FA.lower()).findings == ()


@pytest.mark.parametrize("flag", ["--attention-backend", "--speculative-config.attention_backend"])
def test_a_misspelt_backend_fails_the_check(pair, capsys, flag):
    assert main(["check", *pair, "--spec-tokens=3", flag, "rocm_aiter_f"]) != 0
    assert f"perhaps {FA}." in "".join(capsys.readouterr())


@pytest.fixture
def pair(tmp_path):
    target = write(tmp_path / "target", TARGET | HEADS, BODY)
    return [target, "--spec-model", write(tmp_path / "head", EAGLE3 | HEADS, FC)]


def test_the_flags_that_check_advises_work_and_end_the_advice(pair, capsys):
    assert main(["check", *pair]) == 0
    flags = re.search(r"is ROCM_ATTN\. Add (.*?), or in a config", capsys.readouterr().out)[1]
    assert flags.count(FA) == 2
    assert main(["check", *pair, *shlex.split(flags)]) == 0
    out = capsys.readouterr().out
    assert "eagle3: fits" in out and "length auto" in out and "note" not in out


def run_tune(monkeypatch, arguments, out, winner):
    """The config that was to be measured, the plan, and the drafters of the written config."""
    seen = []

    def measure(config, sample, planned, folder):
        seen.extend([config, planned])
        planned.recommendation = Recommendation(drafter=winner, length=3, reason="")
        return planned

    monkeypatch.setattr(tune, "measure", measure)
    monkeypatch.setattr(tune, "tune_table", lambda _: "")
    monkeypatch.setattr(tune, "render_report", lambda *_: "")
    assert main(["tune", *arguments, "--out", str(out)]) == 0
    (written,) = yaml.safe_load((out / "draftgate.yaml").read_text())["models"].values()
    assert written["drafter"] == winner
    return *seen, written["drafters"]


def test_tune_compares_them_unasked_and_writes_only_the_winner(pair, tmp_path, monkeypatch):
    winner = "eagle3-rocm_aiter_fa"
    config, planned, written = run_tune(monkeypatch, pair, tmp_path / "out", winner)
    names = ["eagle3", winner, "eagle3-rocm_aiter_unified_attn", "eagle3-triton_attn"]
    assert [arm.name for arm in planned.drafters] == names
    assert list(config.models[planned.name].drafters) == names
    assert len({arm.digest for arm in planned.arms}) == 5
    arm = planned.arm(winner)
    assert [(c.option, c.value) for c in arm.changes] == [("engine.attention_backend", FA)]
    assert arm.speculative_config["attention_backend"] == FA
    assert list(written) == ["eagle3", winner]
    assert written[winner]["attention_backend"] == FA
    assert written[winner]["engine"] == {"attention_backend": FA}
    assert "attention_backend" not in json.dumps(written["eagle3"])

    again = ["--config", str(tmp_path / "out/draftgate.yaml")]
    _, planned, written = run_tune(monkeypatch, again, tmp_path / "again", "eagle3")
    assert [arm.name for arm in planned.drafters] == names
    assert list(written) == ["eagle3", winner]


def test_a_named_backend_is_the_only_one_measured(pair, tmp_path, monkeypatch):
    arguments = [*pair, "--attention-backend", TRITON]
    _, planned, _ = run_tune(monkeypatch, arguments, tmp_path / "out", "eagle3")
    assert [arm.name for arm in planned.drafters] == ["eagle3"]
