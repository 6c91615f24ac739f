"""The engine that `train` starts, the head that it shapes, and the trainer's installation."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.drafters.checkpoints.checkpoint import Checkpoint
from draftgate.errors import DraftgateError
from draftgate.measuring.requests import Defaults
from draftgate.prompts.records import Prompt
from draftgate.training import install
from draftgate.training.collecting import explained
from draftgate.training.extraction import FITTED, context_for, engine_options
from draftgate.training.layout import layout_of
from tests.tiny.families import GEMMA_31B, QWEN_27B

FP8 = {"num_bits": 8, "type": "float"}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "u"}}]}]


class Files(dict):
    def read(self, name):
        return json.dumps(self[name]).encode() if name in self else None


def target(config, **files):
    return Checkpoint("org/model", Files({"config.json": config} | files))


@pytest.mark.parametrize(
    ("config", "served", "wanted"),
    [
        ({}, {"kv_cache_dtype": "fp8"}, "auto"),
        ({"quantization_config": {"kv_cache_scheme": None}}, {}, "auto"),
        (
            {"quantization_config": {"kv_cache_scheme": FP8}, "torch_dtype": "float16"},
            {},
            "float16",
        ),
        ({"quantization_config": {"quantization": {"kv_cache_quant_algo": "FP8"}}}, {}, "bfloat16"),
        ({"quantization_config": {"kv_cache_scheme": FP8}}, {"dtype": "half"}, "float16"),
    ],
)
def test_hidden_states_pass_through_no_quantised_cache(config, served, wanted):
    options = engine_options(served, target(config))
    assert options["kv_cache_dtype"] == wanted and options.get("dtype", "auto") == wanted


def test_an_fp8_cache_in_modelopts_own_file_is_seen():
    files = {"hf_quant_config.json": {"quantization": {"kv_cache_quant_algo": "FP8"}}}
    assert engine_options({}, target({}, **files))["kv_cache_dtype"] == "bfloat16"


def test_a_pipelines_gpus_share_each_layer_instead():
    options = engine_options(
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 4}, target(QWEN_27B)
    )
    assert (options["tensor_parallel_size"], options["pipeline_parallel_size"]) == (8, 1)


@given(st.text(min_size=1), st.integers(1, 40_000), st.none() | st.integers(1, 10**6))
def test_the_context_holds_each_prompt_that_the_server_does(text, answer, served):
    prompts = [Prompt("", "Hi"), Prompt("", text, {"max_tokens": answer})]
    context = context_for({"max_model_len": served}, target(QWEN_27B), prompts, Defaults())
    needed = min(len(text.encode()) + answer, served or 10**9)
    assert context == FITTED or needed <= context <= min(32_768, served or 10**9)


@pytest.mark.parametrize(("served", "wanted"), [("8K", 8192), (None, FITTED), ("auto", FITTED)])
def test_an_image_gets_all_the_context_there_is(served, wanted):
    options = {"max_model_len": served}
    assert context_for(options, target(QWEN_27B), [Prompt("", IMAGE)], Defaults()) == wanted


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("Model does not support EAGLE3 interface", "this target cannot have one"),
        ("176 GiB KV cache is needed", "--gpu-memory-utilization"),
        ("NCCL error", "See whether `draftgate serve` starts"),
    ],
)
def test_the_advice_after_a_failed_start_follows_from_its_cause(cause, advice):
    said = str(explained(DraftgateError(cause)))
    assert cause in said and advice in said and ("cannot have" in said) == ("cannot" in advice)


@pytest.mark.parametrize(
    ("config", "wanted"), [(QWEN_27B, (16, 4, 256)), (GEMMA_31B, (32, 16, 256))]
)
def test_a_head_has_its_targets_cache_shape_and_splits_over_eight_gpus(config, wanted):
    layout = layout_of(target(config), {})
    assert (
        tuple(layout[k] for k in ("num_attention_heads", "num_key_value_heads", "head_dim"))
        == wanted
    )


@given(
    st.integers(1, 64), st.integers(1, 16), st.sampled_from([1, 2, 4, 8, 16]), st.integers(0, 600)
)
def test_any_targets_head_is_one_that_transformers_and_vllm_take(blocks, each, ranks, size):
    sizes = {"hidden_size": 128 * blocks, "num_attention_heads": each * ranks, "head_dim": size}
    layout = layout_of(target(sizes | {"vocab_size": 9}), {"tensor_parallel_size": ranks})
    heads = layout["num_attention_heads"]
    assert not (128 * blocks % heads or heads % ranks or heads % layout["num_key_value_heads"])
    assert layout["head_dim"] in (64, 128, 256)


def wheel(folder, name, version, *needs):
    info = f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(
            f"{info}/METADATA", "\n".join(lines + [f"Requires-Dist: {n}" for n in needs])
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        archive.writestr(f"{info}/RECORD", "")


def test_the_trainer_and_what_it_caps_go_into_a_folder_of_their_own(tmp_path):
    wheel(
        tmp_path,
        "speculators",
        install.SPECULATORS,
        "pyyaml<2",
        "idna",
        "torchaudio",
        'x; extra == "dev"',
    )
    wheel(tmp_path, "pyyaml", "1.0")
    # This Python then has another speculators than the one that is needed.
    (other := tmp_path / "site/speculators-0.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: speculators\nVersion: 0.1")
    env = {"PATH": os.defpath, "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(other.parent)}
    env |= {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}

    def run(**more):
        command = [sys.executable, "-m", "draftgate.training.install"]
        return subprocess.run(command, env=env | more, capture_output=True, text=True)

    failed = run()
    assert failed.returncode == 1 and "`train` extra brings, and a package index" in failed.stderr
    first, second = run(PIP_FIND_LINKS=str(tmp_path)), run()
    assert "Installing" in first.stderr and (second.stdout, second.stderr) == (first.stdout, "")
    held = {each.name for each in tmp_path.glob("draftgate/trainer-*/*")}
    assert held == {"pyyaml-1.0.dist-info", f"speculators-{install.SPECULATORS}.dist-info"}
