"""vLLM 0.35's own parser and validators, on what each recipe's config gives an engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import draftgate
from draftgate.config.schema import Config
from draftgate.drafters import recipe_text, recipes
from draftgate.drafters.plan import plan_drafter

pytestmark = [pytest.mark.vllm, pytest.mark.latest, pytest.mark.latest_only]

SOUND = {"model": "org/model", "engine": {}, "env": {}, "speculative": {"method": "mtp"}}
SPOILED = {
    "option": {"engine": {"tensor_paralel_size": 2}},
    "value": {"engine": {"mm_encoder_tp_mode": "both"}},
    "parser": {"engine": {"reasoning_parser": "qwen0"}},
    "variable": {"env": {"VLLM_ROCM_USE_AITR": "1"}},
    "variable's value": {"env": {"VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "INT1"}},
    "key": {"speculative": {"method": "mtp", "moe": "triton"}},
    "backend": {"speculative": {"method": "mtp", "attention_backend": "triton"}},
}


def published_engines():
    for recipe in recipes.every():
        config = Config.model_validate(yaml.safe_load(recipe_text.config(recipe)))
        model = config.models[recipe.target]
        for drafter in model.drafters:
            plan = plan_drafter("m", model, drafter)
            settings = {"model": model.model, "engine": plan.engine, "env": plan.env}
            yield (
                f"{recipe.target} {drafter}",
                settings | {"speculative": plan.speculation.vllm_config},
            )


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    rig = os.environ.get("DRAFTGATE_TEST_VLLM")
    if not rig:
        pytest.skip("needs vLLM 0.35: run `make test-latest`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
        engines = dict(published_engines()) | {k: SOUND | v for k, v in SPOILED.items()}
    site = Path(draftgate.__file__).parent / "engine" / "site"
    env = {
        "PYTHONPATH": os.pathsep.join([str(Path(rig).resolve()), str(site)]),
        "DRAFTGATE_TRITON_INTERPRETER": "1",
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("recipe_probe.py")],
        input=json.dumps(engines | {"sound": SOUND}),
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout.splitlines()[-1])
    assert answer["version"].startswith("0.35.")
    return answer["outcomes"]


def test_vllm_accepts_every_recipe_and_trusts_no_remote_code(outcomes):
    published = {name: outcome for name, outcome in outcomes.items() if "/" in name}
    assert len(published) == 119
    assert {name: outcome for name, outcome in published.items() if "refused" in outcome} == {}
    assert not any(outcome["trust_remote_code"] for outcome in published.values())
    assert published["MiniMaxAI/MiniMax-M3-MXFP8 eagle3"]["tensor_parallel_size"] == 8


@pytest.mark.parametrize("fault", SPOILED)
def test_the_same_probe_refuses_a_wrong_setting(outcomes, fault):
    assert "refused" not in outcomes["sound"]
    assert "refused" in outcomes[fault]
