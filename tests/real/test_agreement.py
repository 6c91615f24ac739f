"""`check` beside vLLM's own parser and config."""

import json

import pytest

from draftgate.cli.main import main
from scripts import rigs
from tests.harness import probe
from tests.real.pair_cases import CASES, FAIL_LATER, SOUND, write_checkpoints
from tests.tiny import INTERPRETER

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.latest]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_checkpoints(folder := tmp_path_factory.mktemp("pairs"))
    return folder


@pytest.fixture(scope="module")
def refusals(folder, vllm):
    return probe("pair_probe", vllm, CASES, folder, **INTERPRETER)


def test_the_spread_has_both_outcomes(refusals):
    assert [refusals[f"{method} {{}}"] for method in SOUND] == [None] * len(SOUND)
    assert 0.3 < sum(map(bool, refusals.values())) / len(refusals) < 0.7


@pytest.mark.parametrize("case", CASES)
def test_what_vllm_refuses_never_fits_and_what_it_takes_is_no_error(
    refusals, folder, vllm, case, monkeypatch, capsys
):
    monkeypatch.chdir(folder)
    (folder / "m.yaml").write_text(json.dumps({"models": {"m": entry(CASES[case], vllm)}}))
    words = [word for word in CASES[case] if word != entry(CASES[case], vllm)["model"]]
    status = main(["check", "--json", "--config", "m.yaml", *words])
    said = capsys.readouterr()
    verdicts = []
    if status != 2:
        [model] = json.loads(said.out)["models"].values()
        assert model["judged_by"].startswith(vllm.name)
        verdicts = [drafter["verdict"] for drafter in model["drafters"].values()]
    if refusals[case]:
        assert status or "fits" not in verdicts, refusals[case]
    else:
        assert bool(status) == (case in FAIL_LATER), said.out + said.err


def entry(words, vllm):
    """The line's model, with the vLLM under test as its own."""
    env = rigs.environment(vllm)
    return {"model": next(word for word in words if not word.startswith("-")), "env": env}
