"""`check` beside vLLM's own parser and config, and the facts beside the vLLM that they describe."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import draftgate
from draftgate.cli.main import main
from draftgate.config.facts import FOLDER
from tests.harness import OTHER_VLLM, ROOT, environment
from tests.real.pair_cases import CASES, FAIL_LATER, SOUND, write_checkpoints

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.latest]


def under_vllm(*words, **options):
    env = environment(DRAFTGATE_TRITON_INTERPRETER="1", HF_HUB_OFFLINE="1")
    site = Path(draftgate.__file__).parent / "engine" / "site"
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), env.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_facts_are_those_of_this_vllm(tmp_path):
    under_vllm("-m", "scripts.vllm_facts", "--folder", tmp_path, cwd=ROOT)
    [fresh] = tmp_path.iterdir()
    assert fresh.name == ("0.35.json" if OTHER_VLLM else "0.32.json")
    assert fresh.read_text() == (FOLDER / fresh.name).read_text(), "run `make facts`"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_checkpoints(folder := tmp_path_factory.mktemp("pairs"))
    return folder


@pytest.fixture(scope="module")
def refusals(folder):
    probe = Path(__file__).with_name("pair_probe.py")
    return json.loads(under_vllm(probe, input=json.dumps(CASES), cwd=folder).splitlines()[-1])


def test_the_spread_has_both_outcomes(refusals):
    assert [refusals[f"{method} {{}}"] for method in SOUND] == [None] * len(SOUND)
    assert 0.3 < sum(map(bool, refusals.values())) / len(refusals) < 0.7


@pytest.mark.parametrize("case", CASES)
def test_what_vllm_refuses_never_fits_and_what_it_takes_is_no_error(
    refusals, folder, case, monkeypatch, capsys
):
    monkeypatch.chdir(folder)
    (folder / "m.yaml").write_text(json.dumps({"models": {"m": entry(CASES[case])}}))
    words = [word for word in CASES[case] if word != entry(CASES[case])["model"]]
    status = main(["check", "--json", "--config", "m.yaml", *words])
    said = capsys.readouterr()
    verdicts = []
    if status != 2:
        [model] = json.loads(said.out)["models"].values()
        assert model["judged_by"].startswith("0.35" if OTHER_VLLM else "0.32")
        verdicts = [drafter["verdict"] for drafter in model["drafters"].values()]
    if refusals[case]:
        assert status or "fits" not in verdicts, refusals[case]
    else:
        assert bool(status) == (case in FAIL_LATER), said.out + said.err


def entry(words):
    """The line's model, with the vLLM under test as its own."""
    env = {"PYTHONPATH": str(ROOT / OTHER_VLLM)} if OTHER_VLLM else {}
    return {"model": next(word for word in words if not word.startswith("-")), "env": env}
