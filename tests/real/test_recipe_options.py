"""The newest vLLM's own parser and validators, on what each recipe's config gives an engine."""

import pytest
import yaml

from draftgate.config.schema import Config, Drafter
from draftgate.config.vllm.facts import known
from draftgate.drafters.attention import FAVOURED, Backends
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.plan import plan_drafter
from draftgate.drafters.recipes import catalog, text
from tests.harness import probe

pytestmark = [pytest.mark.vllm, pytest.mark.latest_only]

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
    for recipe in catalog.every():
        config = Config.model_validate(yaml.safe_load(text.config(recipe, None)))
        model = config.models[recipe.target]
        for drafter in model.drafters:
            plan = plan_drafter("m", model, drafter, CheckpointCache())
            settings = {"model": model.model, "engine": plan.engine, "env": plan.env}
            yield (
                f"{recipe.target} {drafter}",
                settings | {"speculative": plan.speculation.vllm_config},
            )


def rocm_engines():
    """What `tune` adds on ROCm."""
    for name in known()[-1].rocm_backends:
        drafter = Backends(name, name).given_to(Drafter(method="mtp"))
        speculative = {"method": "mtp", **drafter.vllm_keys}
        yield name, SOUND | {"engine": drafter.engine, "speculative": speculative}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, vllm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
        engines = dict(published_engines()) | {k: SOUND | v for k, v in SPOILED.items()}
    answer = probe("recipe_probe", vllm, engines | dict(rocm_engines()) | {"sound": SOUND})
    assert answer["version"].startswith(vllm.release)
    return answer["outcomes"]


def test_vllm_accepts_every_recipe_and_trusts_no_remote_code(outcomes):
    published = {name: outcome for name, outcome in outcomes.items() if "/" in name}
    assert len(published) == 119
    assert {name: outcome for name, outcome in published.items() if "refused" in outcome} == {}
    assert not any(outcome["trust_remote_code"] for outcome in published.values())
    assert published["MiniMaxAI/MiniMax-M3-MXFP8 eagle3"]["tensor_parallel_size"] == 8


def test_vllm_accepts_each_of_rocms_backends_for_a_target_and_its_draft(outcomes):
    names = list(dict(rocm_engines()))
    assert FAVOURED in names
    assert [outcomes[name] for name in names if "refused" in outcomes[name]] == []


@pytest.mark.parametrize("fault", SPOILED)
def test_the_same_probe_refuses_a_wrong_setting(outcomes, fault):
    assert "refused" not in outcomes["sound"]
    assert "refused" in outcomes[fault]
