"""The trainer alone, on heads of other formats and configs of other families. No engine starts."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftgate.config.schema import Model
from draftgate.config.vllm.versions import OLDEST
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.errors import ConfigError, DraftgateError
from draftgate.measuring.requests import Defaults
from draftgate.messages.training import EMBEDDINGS, NORM, OUTPUT, Job
from draftgate.prompts.records import Prompt
from draftgate.training.collecting import explained
from draftgate.training.extraction import context_for
from draftgate.training.head_spec import METHODS, plan_head, read_target
from draftgate.training.trainer.target import check_logits, logit_scale
from tests.harness import probe
from tests.tiny import ALPHABET, checkpoint, greedy_text, weights
from tests.tiny.families import GEMMA_31B, NARROWED, QWEN_27B
from tests.tiny.oracle import HOLES

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

TARGET = checkpoint("target")
LAYERS = {k: v for k, v in load_file(TARGET / "model.safetensors").items() if "layers." not in k}
LETTERS = torch.tensor(list(ALPHABET.encode()))
KNOWS = {name: 1 - len(HOLES[name]) / len(ALPHABET) for name in METHODS}


def without_output_layer(config, tensors):
    del tensors["lm_head.weight"]


def without_vocabulary_size(config, tensors):
    del config["draft_vocab_size"]


def with_letters_alone_and_backwards(config, tensors):
    """And no `t2d`, which vLLM does not read."""
    config["draft_vocab_size"], tokens = len(LETTERS), LETTERS.flip(0)
    tensors["lm_head.weight"] = tensors["lm_head.weight"][tokens]
    tensors["d2t"] = tokens - torch.arange(len(tokens))


def with_fused_matrices(config, tensors):
    parts = [tensors.pop(f"midlayer.self_attn.{x}_proj.weight") for x in "qkv"]
    tensors["midlayer.self_attn.qkv_proj.weight"] = torch.cat(parts)


def with_half_rotated(config, tensors):
    """It reads the state of a whole alphabet ago, which it finds only by the right rotation."""
    config["rope_parameters"]["partial_rotary_factor"] = 0.5
    angles = -len(ALPHABET) * weights.ROPE_THETA ** (-np.arange(16) / 16)
    query, key = (tensors[f"midlayer.self_attn.{x}_proj.weight"].zero_() for x in "qk")
    query[:32, weights.CONSTANT] = 100 * torch.tensor([*np.cos(angles), *np.sin(angles)])
    key[:16, weights.CONSTANT] = 1 / weights.LEVEL


def with_useless_output_layer(config, tensors):
    tensors["lm_head.weight"] = torch.tensor(weights.head("useless")).float()


def with_the_wrong_tokens(config, tensors):
    """As speculators makes them: rows of the target's output layer, and its embeddings."""
    config["draft_vocab_size"], tokens = 30, torch.arange(80, 110)
    tensors |= {"d2t": tokens - torch.arange(30), "lm_head.weight": LAYERS[OUTPUT][tokens]}
    tensors["embed_tokens.weight"] = LAYERS[EMBEDDINGS].clone()


def with_a_gate(config, tensors):
    tensors["layers.0.self_attn.g_proj.weight"] = torch.ones(2, 128)


def without_a_norm(config, tensors):
    del tensors["norm.weight"]


# Each with the share of its first guesses that vLLM accepts, by the oracle.
GIVEN = {
    "eagle3": ("eagle3", None, KNOWS["eagle3"]),
    "dflash": ("dflash", None, KNOWS["dflash"]),
    "no output layer": ("eagle3", without_output_layer, 1),
    "no draft_vocab_size": ("eagle3", without_vocabulary_size, KNOWS["eagle3"]),
    "d2t alone": ("eagle3", with_letters_alone_and_backwards, KNOWS["eagle3"]),
    "fused": ("eagle3", with_fused_matrices, KNOWS["eagle3"]),
    "partial RoPE": ("eagle3", with_half_rotated, KNOWS["eagle3"]),
    # It undoes the holes' error, and makes that error everywhere else.
    "own output layer": ("dflash", with_useless_output_layer, 1 - KNOWS["dflash"]),
}
REFUSED = {
    "gate": ("dflash", with_a_gate, "has the tensor layers.0.self_attn.g_proj.weight"),
    "gap": ("eagle3", without_a_norm, "lacks the tensor norm.weight"),
}


def changed(folder, name, change):
    shutil.copytree(checkpoint(name), folder)
    config, tensors = json.loads((folder / "config.json").read_text()), tensors_of(folder)
    if change:
        change(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def tensors_of(folder):
    return {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}


def states_of(text):
    """As the engine stores them, which tests/real/test_train.py holds it to."""
    tokens = torch.tensor(list(text.encode()))
    states = LAYERS[EMBEDDINGS][tokens][:, None].repeat(1, 4, 1).bfloat16()
    return {"token_ids": tokens, "hidden_states": states, "loss_mask": torch.arange(len(text)) > 29}


def job_for(folder, target, method=None, start=None, **more):
    spec = plan_head("m", Model(model=str(target)), method, start and str(start))
    folder.mkdir(exist_ok=True)
    given = {"method": spec.method, "layout": spec.layout, "taps": spec.taps, "devices": None}
    places = {"folder": folder, "target": target, "samples": folder, "layers": folder} | more
    paths = {key: str(value) for key, value in places.items()}
    return Job(**given, **paths, start=start and str(start), seconds=1e-6)


def configured(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("heads"), {}
    (samples := folder / "samples").mkdir()
    for number, letter in enumerate(ALPHABET):
        save_file(states_of(greedy_text(letter, 240)), samples / f"{number}.safetensors")
    save_file(LAYERS, folder / "model.safetensors")
    (folder / "scale.json").write_text("1")
    for name, (kind, change, _) in (GIVEN | REFUSED).items():
        start = changed(folder / f"given {name}", kind, change)
        job = job_for(folder / name, TARGET, start=start, samples=samples, layers=folder)
        cases[name] = ("train", job.model_dump())
    start = changed(folder / "given narrow", "eagle3", with_the_wrong_tokens)
    job = job_for(folder / "revision", TARGET, start=start, samples=samples, layers=folder)
    cases["revision"] = ("train", job.model_dump() | {"is_revision": True})
    for family, config in NARROWED.items():
        target = configured(folder / family, config)
        for method in METHODS:
            job = job_for(target / method, target, method)
            cases[f"{family} {method}"] = ("build", job.model_dump())
    return SimpleNamespace(folder=folder, found=probe("trainer_probe", OLDEST, cases))


@pytest.mark.parametrize("name", GIVEN)
def test_a_head_starts_at_the_acceptance_that_it_serves_with(trained, name):
    curve = trained.found[name]["curve"]
    assert [point["step"] for point in curve] == [0, 1]  # The clock has ended its training.
    assert curve[0]["positions"][0] == pytest.approx(GIVEN[name][2], abs=0.07)


@pytest.mark.parametrize("name", GIVEN)
def test_a_head_comes_back_in_its_own_format(trained, name):
    given, head = (trained.folder / part for part in (f"given {name}", f"{name}/head"))
    before, after, kept = map(tensors_of, (given, head, head.with_name("given")))
    assert json.loads((head / "config.json").read_text()) == json.loads(
        (given / "config.json").read_text()
    )
    assert before.keys() == after.keys() and all(torch.equal(before[k], kept[k]) for k in before)
    for key, tensor in before.items():  # One step moves it little.
        torch.testing.assert_close(after[key], tensor, atol=0.01, rtol=0.01)


def test_a_revisions_vocabulary_follows_the_traffic_at_the_same_size(trained):
    tensors = tensors_of(trained.folder / "revision/head")
    tokens = tensors["d2t"] + torch.arange(30)
    assert tokens.tolist() == [80, 81, 82, 83, *LETTERS.tolist()]
    assert torch.equal(tensors["lm_head.weight"], LAYERS[OUTPUT][tokens])
    assert "embed_tokens.weight" not in tensors
    assert trained.found["revision"]["curve"][0]["positions"][0] > 0.95


@pytest.mark.parametrize("name", REFUSED)
def test_a_head_that_the_trainer_would_change_in_silence_is_refused(trained, name):
    assert REFUSED[name][2] in trained.found[name]


@pytest.mark.latest
def test_vllm_loads_the_head_of_each_family_by_each_method(trained, vllm):
    cases = [
        (str(TARGET), m, trained.found[f"{family} {m}"]) for family in NARROWED for m in METHODS
    ]
    made = probe(
        "head_probe", vllm, cases, TORCHDYNAMO_DISABLE="1", DRAFTGATE_TRITON_INTERPRETER="1"
    )
    assert made == ["Eagle3LlamaForCausalLM", "DFlashQwen3ForCausalLM"] * len(NARROWED)


def test_the_loader_takes_no_more_workers_than_shared_memory_holds(trained):
    # Eight GPUs in 16 GiB, one GPU in 16 GiB, and one in Docker's 64 MiB.
    assert [each["num_workers"] for each in trained.found["loading"]] == [0, 2, 0]


@pytest.mark.parametrize(("gain", "scale"), [(1, 1), (8, 1 / 8), (0, None), (-1, None)])
def test_the_trainers_logits_must_give_vllms_tokens(tmp_path, gain, scale):
    states = states_of(ALPHABET)
    logprobs = (states["hidden_states"][:, -1].float() @ LAYERS[OUTPUT].T).log_softmax(1).topk(20)
    tops = [
        dict(zip(*row, strict=True))
        for row in zip(logprobs[1].tolist(), logprobs[0].tolist(), strict=True)
    ]
    save_file(states, tmp_path / "probe")
    save_file(LAYERS | {NORM: gain * LAYERS[NORM]}, tmp_path / "model.safetensors")
    (tmp_path / "probes.json").write_text(
        json.dumps([{"sample": "probe", "top_logprobs": tops[6:]}])
    )
    if scale:
        check_logits(job_for(tmp_path, TARGET))
        assert logit_scale(tmp_path) == pytest.approx(scale, rel=0.01)
    else:
        with pytest.raises(ConfigError, match="at only 0 of 20 places"):
            check_logits(job_for(tmp_path, TARGET))


@pytest.mark.latest_only
def test_the_engine_for_hidden_states_fits_an_mi300x_by_vllms_planner(tmp_path, vllm):
    cases, prompts = [], [[Prompt("", "x" * size)] for size in (4000, 400_000)]
    for name, config, weights_gib in (("qwen", QWEN_27B, 52), ("gemma", GEMMA_31B, 58)):
        model = Model(model=str(configured(tmp_path / name, config)))
        target = read_target(model, CheckpointCache())
        contexts = [262_144, *(context_for({}, target, each, Defaults()) for each in prompts)]
        for ranks in (1, 2):
            free = 0.9 * 192 - weights_gib / ranks
            cases += [(config["text_config"], ranks, free, context) for context in contexts]
    found = probe("planner_probe", vllm, cases)
    for as_served, short, long in zip(found[::3], found[1::3], found[2::3], strict=True):
        advice = str(explained(DraftgateError(as_served)))
        assert "max_model_len" in as_served and "more of it than serving does" in advice
        assert 4256 < short < 8192 and long > 100_000
