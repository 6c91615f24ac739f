"""New revisions of a head, under traffic whose every answer is checked."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.harness import node_flags, probe, serve, site, wait_for
from tests.real.cycle import FORKED_WORKERS
from tests.real.revisions import traffic, updates, verdict
from tests.tiny import ALPHABET, Pair, checkpoint, expected_counts, greedy_text, weights
from tests.tiny.revisions import publish

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def always_right(config, tensors):
    tensors["lm_head.weight"] = torch.tensor(weights.head()).float()


# A step takes a tenth of a second or more under Triton's interpreter.
SHORT_TURNS = """from draftgate.speculation import trial
trial.FEWEST_REQUESTS, trial.FEWEST_DRAFTS = 2, 4
"""
BROKEN = {
    "2-nan": (lambda _, t: t["fc.weight"][0].fill_(torch.nan), "holds NaN"),
    "3-wider": (lambda c, _: c.update(intermediate_size=128), "intermediate_size is 128"),
    "4-gap": (lambda _, t: t.pop("norm.weight"), "norm.weight is absent"),
    "5-cut": (None, "cut short"),
    "5-integers": (lambda _, t: t.update({"fc.weight": t["fc.weight"].char()}), "torch.int8"),
}


def select(gateway, **change):
    return gateway.admin("/admin/models/m/revision", "PUT", change)


def accepted(gateway):
    """Of one request, at length 3."""

    def total():
        return gateway.metrics().get("draftgate_accepted_tokens_total") or 0

    before = total()
    assert gateway.text("abc", 21) == greedy_text("abc", 21)
    return total() - before


@pytest.fixture(scope="module")
def run(tmp_path_factory, vllm):
    """It starts with a useless head under `auto`, with lookup."""
    folder = tmp_path_factory.mktemp("revisions")
    model = Pair("eagle3", "target", "useless").model(updates=str(folder), candidate_lengths=[0, 3])
    env = site(tmp_path_factory.mktemp("site"), SHORT_TURNS)
    with serve({"models": {"m": model}}, env=env, vllm=vllm) as gateway:
        with traffic(gateway, lengths=(9,), count=2):
            wait_for(lambda: gateway.model()["current_length"] == 0, timeout=300)
            publish(folder, "1-better", change=always_right)
            wait_for(lambda: updates(gateway)["trial"])
            for _ in range(3):  # Lookup drafts these.
                assert gateway.text(ALPHABET + "abcde", 9) == greedy_text("e", 9)
            better = verdict(gateway, "1-better")
            for name, (change, _) in BROKEN.items():
                publish(folder, name, change=change) if change else cut(folder, name)
            wait_for(lambda: updates(gateway)["failures"].keys() == BROKEN.keys())
            broken, failing = gateway.model(), gateway.metrics()
            publish(folder, "6-worse", "useless")
            worse = verdict(gateway, "6-worse")
            wait_for(lambda: not updates(gateway)["failures"])  # They get no trial now.
        seen = {"better": better, "broken": broken, "failing": failing, "worse": worse}
        yield SimpleNamespace(gateway=gateway, folder=folder, after=gateway.model(), **seen)


def cut(folder, name):
    draft = publish(folder, ".cut")
    os.truncate(file := draft / "model.safetensors", file.stat().st_size // 2)
    draft.rename(folder / name)


@pytest.mark.gpu
@pytest.mark.latest
def test_a_better_head_is_kept_where_the_old_one_had_lost_to_no_drafter(run):
    assert (run.better["result"], run.better["against"]) == ("kept", "base")
    # Lookup is always right here, and counts for neither.
    assert (run.better["old_accepted"], run.better["new_accepted"]) == (0, 3)
    assert run.failing.get("draftgate_source_accepted_tokens_total", source="lookup") > 0


@pytest.mark.gpu
@pytest.mark.latest
def test_broken_revisions_are_refused_with_their_reasons_and_a_worse_one_is_dropped(run):
    for name, (_, reason) in BROKEN.items():
        assert reason in run.broken["updates"]["failures"][name]
        assert any(name in warning for warning in run.broken["warnings"])
    assert run.failing.get("draftgate_revision_failing_loads") == len(BROKEN)
    assert (run.worse["result"], run.worse["pairs"]) == ("worse", 3)
    assert run.after["updates"]["revision"] == "1-better"
    assert not any(run.after["restarts"].values())
    metrics = run.gateway.metrics()
    assert metrics.get("draftgate_revision_info", revision="1-better") == 1
    assert metrics.get("draftgate_revision_age_seconds") > 0
    assert [
        metrics.get("draftgate_revision_trials_total", result=r) for r in ("kept", "worse")
    ] == [1, 1]


@pytest.mark.latest
def test_an_operator_goes_back_and_pins_and_a_trial_with_no_traffic_says_so(run):
    gateway = run.gateway
    gateway.change("m", num_speculative_tokens=3).raise_for_status()
    assert accepted(gateway) == 15
    assert select(gateway, revision="2-nan").status_code == 422 and accepted(gateway) == 15
    assert "1-better" in select(gateway, revision="../x").json()["error"]["message"]
    assert select(gateway, revision="base", pin=True).json()["updates"]["pinned"]
    publish(run.folder, "7-later")
    assert accepted(gateway) == 0 and updates(gateway)["trial"] is None
    select(gateway, pin=False).raise_for_status()
    wait_for(
        lambda: (updates(gateway)["trial"] or {}).get("waiting") == "there is too little traffic"
    )
    shutil.rmtree(run.folder / "7-later")
    wait_for(lambda: updates(gateway)["trial"] is None)
    assert accepted(gateway) == 0
    select(gateway, revision="1-better").raise_for_status()
    assert accepted(gateway) == 15


def test_a_restart_comes_back_with_the_kept_revision_which_outlasts_its_files(run):
    gateway = run.gateway
    gateway.change("m", num_speculative_tokens=3).raise_for_status()
    gateway.engine_core().kill()
    wait_for(
        lambda: gateway.model()["restarts"]["crash"] and gateway.model()["state"] == "ready", 200
    )
    assert json.loads((run.folder / "state.json").read_text())["format_version"] == 1
    shutil.rmtree(run.folder)
    wait_for(lambda: any("1-better, is gone" in warning for warning in gateway.model()["warnings"]))
    assert accepted(gateway) == 15


def with_its_cache_negated(config, tensors):
    """It drafts well from its own cache, and never from the old head's."""
    always_right(config, tensors)
    for name in "vo":
        tensors[f"midlayer.self_attn.{name}_proj.weight"] *= -1


def test_a_cached_prompt_from_the_other_weights_biases_no_trial_on_two_nodes(tmp_path):
    folder = tmp_path / "revisions"
    model = Pair("eagle3", "target", "far_eagle3").model(
        updates=str(folder), num_speculative_tokens=1
    )
    config, flags = {"models": {"m": model}}, (*node_flags(), "--tensor-parallel-size", 2)
    env = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} | site(tmp_path, SHORT_TURNS)
    with (
        serve(config, *flags, "--node-rank", 1, "--headless", env=env, wait="listening"),
        serve(config, *flags, "--node-rank", 0, env=env | FORKED_WORKERS) as gateway,
        traffic(gateway, ALPHABET * 12, (104,), count=2),
    ):
        wait_for(lambda: gateway.metrics().get("vllm:prefix_cache_hits_total"))
        publish(folder, "1", "far_eagle3", with_its_cache_negated)
        found = verdict(gateway, "1")
    assert found["result"] == "kept" and found["new_accepted"] == 1
    assert 0.65 < found["old_accepted"] < 0.9


@pytest.mark.gpu
def test_a_new_replica_starts_with_a_dflash_heads_kept_revision(tmp_path, vllm):
    def blind(config, tensors):
        tensors["layers.0.self_attn.v_proj.weight"].zero_()

    publish(tmp_path, "1", "dflash", blind)
    (tmp_path / "state.json").write_text('{"format_version": 1, "serving": "1", "judged": ["1"]}')
    model = Pair("dflash", "target", "dflash").model(
        updates=str(tmp_path), num_speculative_tokens=3
    )
    with serve({"models": {"m": model}}, vllm=vllm) as gateway:
        blinded = accepted(gateway)
        select(gateway, revision="base").raise_for_status()
        gateway.text("abcd", 21)
        before = gateway.metrics().get("draftgate_accepted_tokens_total")
        gateway.text("abcd", 21)
        gained = gateway.metrics().get("draftgate_accepted_tokens_total") - before
    assert blinded < 3 < gained == sum(expected_counts("dflash", "abcd", 21, 3).accepted)


@pytest.mark.latest
def test_as_on_a_gpu_every_tensor_keeps_its_address_and_the_targets_are_untouched(vllm):
    cases = [
        (str(checkpoint("target")), name, str(checkpoint(name))) for name in ("eagle3", "dflash")
    ]
    eagle, dflash = probe(
        "weights_probe", vllm, cases, TORCHDYNAMO_DISABLE="1", DRAFTGATE_TRITON_INTERPRETER="1"
    )
    for found in (eagle, dflash):
        assert found["moved"] == found["not restored"] == []
        assert "model.fc.weight" in found["loaded"] and "embed_tokens" not in str(found["loaded"])
    assert "lm_head.weight" in set(eagle["loaded"]) - set(dflash["loaded"])
    assert {"_fused_kv_weight", "_k_norm_weights"} <= set(dflash["loaded"])
