"""`vllm serve` lines and failed starts, on real vLLM."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.harness import COLD, is_alive, serve, wait_for
from tests.tiny import checkpoint, greedy_text
from tests.unit import mock_hub

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SMALL = ("--max-model-len", "1k", "--kv_cache_memory_bytes=268435456")


MIDDLEWARE = """
from starlette.responses import Response

async def check(request, call_next):
    allowed = "x-pass" in request.headers or request.url.path in ("/metrics", "/v1/models")
    return await call_next(request) if allowed else Response(status_code=403)
"""


def adapter(folder):
    """A LoRA adapter that changes nothing."""
    width = json.loads((checkpoint("target") / "config.json").read_text())["hidden_size"]
    shapes = {"A": (8, width), "B": (width, 8)}
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    tensors = {name.format(part): np.zeros(shape, np.float32) for part, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_a_vllm_serve_line_keeps_its_meaning_and_nothing_survives_sigkill(tmp_path):
    speculative = '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}'
    line = (
        *(checkpoint("target"), *SMALL, "-tp", 1, "--no-enable-prefix-caching"),
        *("--served-model-name", "first", "second", "--speculative-config", speculative),
        *("--enable-lora", "--lora-modules", f"sql={adapter(tmp_path)}", "--dtype", "bfloat16"),
        *("--override-generation-config.max_new_tokens", 40, "--disable-log-stats"),
    )
    (tmp_path / "doorman.py").write_text(MIDDLEWARE)
    env = {"VLLM_API_KEY": "secret", "PYTHONPATH": str(tmp_path), **COLD}
    with serve(None, *line, "--middleware", "doorman.check", env=env) as gateway:
        assert gateway.http.get("/v1/models").status_code == 401
        gateway.http.headers["Authorization"] = "Bearer secret"
        assert gateway.http.post("/v1/completions", json={"prompt": "a"}).status_code == 403
        gateway.http.headers["X-Pass"] = "1"
        assert gateway.http.get("/v1/models/second").json()["max_model_len"] == 1000
        for name, answers_as in (("second", "first"), ("sql", "sql")):
            answer = gateway.complete("a", 50, model=name)
            assert answer["model"] == answers_as
            assert answer["choices"][0]["text"] == greedy_text("a", 40)
        assert gateway.model()["num_speculative_tokens"] == 2
        assert gateway.metrics().get("draftgate_accepted_tokens_total") > 0
        assert gateway.metrics().get("vllm:cache_config_info", enable_prefix_caching=False) == 1

        processes = gateway.descendants()
        folder = Path(gateway.engines()[0].cmdline()[-1]).parent
        assert gateway.engine_core() in processes
        gateway.process.kill()
        wait_for(lambda: not any(map(is_alive, processes)) and not folder.exists())


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (("--max-model-len", "long"), 2, "argument --max-model-len: invalid"),
        (("--kv-cache-memory-bytes", 2**50), 1, "ValueError: Available memory"),
    ],
)
def test_a_failed_start_ends_with_its_cause_and_the_log(flags, status, cause):
    with serve(None, checkpoint("target"), *flags, wait=None) as gateway:
        assert gateway.process.wait(300) == status
        said, where = gateway.log.splitlines()[-2:]
        assert cause in said
        assert "Traceback" in Path(where.removeprefix("  Engine log: ")).read_text()


def test_a_mistyped_option_ends_it_before_any_engine_starts():
    with serve(None, checkpoint("target"), "--max-modle-len", 9, wait=None) as gateway:
        assert gateway.process.wait(60) == 2
        [said] = gateway.log.splitlines()
        assert "no option --max-modle-len. Did you mean --max-model-len?" in said


def test_a_mistyped_model_is_named_at_once_and_again_as_the_likely_cause(monkeypatch, tmp_path):
    with mock_hub.serving(monkeypatch, tmp_path), serve(None, "org/typo", wait=None) as gateway:
        assert gateway.process.wait(300) == 1
        before, after = gateway.log.split("loading with drafter")
        assert "the hub has no such repository. Check the spelling" in before
        assert "Likely cause: org/typo is no folder here, and the hub has no such" in after


def test_a_long_download_shows_and_a_drafter_that_fails_to_load_is_named(monkeypatch, tmp_path):
    head = checkpoint("eagle3")
    line = (checkpoint("target"), *SMALL, "--spec-model", "org/head")
    with mock_hub.serving(monkeypatch, tmp_path) as hub:
        files = hub.publish("org/head", json.loads((head / "config.json").read_text()))
        files["model.safetensors"] = (head / "model.safetensors").read_bytes()[:-1]
        hub.finishing.clear()
        with serve(None, *line, wait=None) as gateway:
            wait_for(lambda: "downloading org/head (" in gateway.log, timeout=200)
            hub.finishing.set()
            assert gateway.process.wait(300) == 1
            cause, advice, _ = gateway.log.splitlines()[-3:]
            assert "SafetensorError" in cause
            assert "It failed in the drafter 'eagle3' (org/head): download or copy it" in advice
