import json
import subprocess
import sys

import pytest

from draftgate.cli.main import main
from draftgate.config.vllm.facts import target_vllm
from tests.unit.checkpoints import BODY, DFLASH, EAGLE3, FC, TARGET, write


@pytest.fixture(autouse=True)
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "target", TARGET, BODY)
    write(tmp_path / "block", DFLASH, FC)
    write(tmp_path / "narrow", EAGLE3 | {"hidden_size": 48}, FC)


def test_a_checkpoint_alone_is_enough(capsys):
    assert main(["check", "target", "--spec-model", "block"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "target",
        "  dflash: fits. dflash from block, length auto among 0, 3, 7, 11, 15 (default 15), "
        "with lookup",
        "",
        f"Judged by {target_vllm({})}.",
        "0 errors, 0 warnings",
    ]


def test_a_warning_passes_an_error_fails_and_bad_usage_differs(capsys):
    assert main(["check", "target", "--spec-model", "block", "--spec-tokens", "20"]) == 0
    assert "warning: models.target.drafters.dflash: length 20" in capsys.readouterr().out
    assert main(["check", "target", "--spec-model", "narrow"]) == 1
    assert "error: models.target.drafters.eagle3: " in capsys.readouterr().out
    assert main(["check", "target", "--drafter", "egale3"]) == 2


def test_json_covers_every_declared_drafter_and_the_gpus(tmp_path, capsys):
    drafters = {"good": {"model": "block"}, "bad": {"model": "narrow"}, "lost": {"model": "./lost"}}
    engine = {"tensor_parallel_size": 2}
    model = {"model": "target", "drafters": drafters, "devices": [0], "engine": engine}
    (tmp_path / "c.yaml").write_text(json.dumps({"models": {"m": model}}))
    assert main(["check", "--config", "c.yaml", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["ok"] is False
    verdicts = {name: d["verdict"] for name, d in result["models"]["m"]["drafters"].items()}
    assert verdicts == {"good": "fits", "bad": "fails", "lost": "unchecked"}
    assert [(finding["level"], finding["place"]) for finding in result["findings"]] == [
        ("error", "models.m.drafters.bad"),
        ("warning", "models.m.drafters.lost"),
        ("error", "models.m.devices"),
    ]


@pytest.mark.parametrize("flags", [[], ["--drafter", "ngram"], ["--spec-model", "block"]])
def test_a_missing_target_is_reported_once(capsys, flags):
    assert main(["check", "./absent", *flags]) == 0
    assert capsys.readouterr().out.count("there is no folder ./absent") == 1


def test_local_folders_need_no_heavy_library():
    script = (
        "import sys; from draftgate.cli.main import main;"
        "assert main(['check', 'target', '--spec-model', 'block']) == 0;"
        "print({'vllm', 'torch', 'transformers', 'huggingface_hub', 'httpx'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output.splitlines()[-1] == "set()"
