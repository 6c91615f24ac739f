"""`check`'s size of a recurrent state, against vLLM's own model classes. No engine starts."""

import itertools

import pytest

from draftgate.drafters.checkpoints.checkpoint import Settings
from draftgate.drafters.checks.memory import Footprint
from tests.harness import probe
from tests.unit.checkpoints import DELTA_NET, GRANITE, KIMI, NEMOTRON, TEXT, without

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.latest]

# Each with its number of recurrent layers.
TARGETS = [
    ("Qwen3_5ForConditionalGeneration", DELTA_NET, 8),
    ("Qwen3NextForCausalLM", without(DELTA_NET, "mamba_ssm_dtype", "layer_types"), 9),
    ("NemotronHForCausalLM", NEMOTRON, 8),
    ("GraniteMoeHybridForCausalLM", GRANITE, 8),
    ("FalconH1ForCausalLM", without(GRANITE, "layer_types") | {"mamba_d_ssm": 128}, 12),
    ("KimiLinearForCausalLM", KIMI, 8),
]
ENGINES = [
    {},
    {"tensor_parallel_size": 4},
    {"dtype": "float32"},
    {"mamba_cache_dtype": "float32"},
    {"mamba_ssm_cache_dtype": "float32"},
    {"mamba_ssm_cache_dtype": "bfloat16"},
]


def test_a_state_is_as_large_as_vllm_makes_it(vllm):
    cases, ours = [], []
    for (name, family, layers), engine, length in itertools.product(TARGETS, ENGINES, (0, 3, 15)):
        cases.append((name, TEXT | family, engine, length))
        ours.append(Footprint(Settings(TEXT | family), engine).state_bytes(length) / layers)
    theirs = probe("state_probe", vllm, cases)
    compared = zip(cases, ours, theirs, strict=True)
    assert [(case[0], *case[2:], a, b) for case, a, b in compared if a != b] == []
