import re
import socket
import subprocess
from pathlib import Path

from tests import harness
from tests.faults.support import COMMAND, DRAFTERS, TARGET, ask, code, model, serve
from tests.harness import wait_for


def test_a_loading_model_gives_503_while_the_gateway_answers(tmp_path):
    with serve(engine={"wait_for": str(tmp_path / "go")}, wait="listening") as gateway:
        response = ask(gateway)
        assert code(response) == (503, "model_loading")
        assert int(response.headers["retry-after"]) > 0
        probes = ("/live", "/health", "/ready", "/health_generate", "/metrics", "/v1/models")
        assert [gateway.http.get(p).status_code for p in probes] == [200, 503, 503, 503, 200, 200]
        (tmp_path / "go").touch()
        gateway.wait_ready()
        assert {gateway.http.get(p).status_code for p in probes} == {200}


def test_a_failed_start_names_the_cause_and_the_log():
    with serve(engine={"fail_if": "/"}, drafters=DRAFTERS, wait=None) as gateway:
        assert gateway.process.wait(30) == 1
        last = gateway.log.splitlines()[-2:]
        assert last[0] == "draftgate: m could not be started: ValueError: bad weights"
        assert "bad weights" in Path(re.fullmatch(r"  Engine log: (.*)", last[1])[1]).read_text()


def test_a_start_that_hangs_ends_at_its_deadline():
    with serve(engine={"load_seconds": 600}, start_timeout=0.5, wait=None) as gateway:
        assert gateway.process.wait(30) == 1
        assert "start_timeout" in gateway.log


def test_a_download_that_outlasts_the_deadline_is_named_with_the_remedy(tmp_path):
    blobs = tmp_path / "models--org--big" / "blobs"
    blobs.mkdir(parents=True)
    (blobs / "done").write_bytes(bytes(2_000_000))
    (blobs / "a.incomplete").write_bytes(bytes(1_000_000))
    engine = {"holds_open": str(blobs / "a.incomplete"), "load_seconds": 600}
    with serve(engine=engine, start_timeout=4, wait=None) as gateway:
        assert gateway.process.wait(30) == 1
        assert "it was still downloading org/big (3 MB so far). Raise it, or" in gateway.log


def test_an_engine_that_dies_on_its_first_request_never_turns_ready():
    with serve(engine={"always": "core_dies"}, wait=None) as gateway:
        assert gateway.process.wait(30) == 1
        assert "ready in" not in gateway.log


def test_one_failed_model_leaves_the_other_serving_and_the_server_ready_only_once_it_has_started(
    tmp_path,
):
    (broken := tmp_path / "broken").touch()
    models = {"bad": model(engine={"fail_if": str(broken)}, max_restarts=0), "good": model()}
    with serve(models=models, wait="listening") as gateway:
        wait_for(lambda: gateway.http.get("/health").is_success)
        assert code(gateway.http.get("/ready")) == (503, "not_ready")
        assert ask(gateway, model="good").is_success
        assert code(ask(gateway, model="bad")) == (503, "model_failed")
        assert code(ask(gateway)) == (400, "model_required")
        assert gateway.http.get("/ready?model=bad").status_code == 503
        assert gateway.http.get("/ready?model=good").status_code == 200
        assert gateway.metrics().get("draftgate_engine_up", model_name="bad") == 0

        broken.unlink()
        assert gateway.change("bad", drafter="none").is_success
        broken.touch()
        ask(gateway, model="bad", act="crash")
        assert gateway.model("bad")["state"] == "failed" and gateway.http.get("/ready").is_success


def test_models_get_separate_gpus_and_those_that_share_one_start_in_turn(tmp_path):
    journal = tmp_path / "journal"
    shared = {"gpu_memory_utilization": 0.4, "journal": str(journal), "load_seconds": 0.5}
    models = {
        "a": model(devices=[0], engine=shared),
        "b": model(devices=[0], engine=shared),
        "c": model(engine={"tensor_parallel_size": 2}),
    }
    with serve(models=models, env={"AS_ON_GPUS": "1"}) as gateway:
        assert journal.read_text().split() == ["begin", "end", "begin", "end"]
        given = [ask(gateway, model=n, act="echo").json()["options"]["device_ids"] for n in models]
        assert given == [[0], [0], [1, 2]]


def test_an_unsupported_vllm_is_tried_with_a_warning():
    with serve(engine={"version": "0.41.0"}) as gateway:
        harness.wait_for(lambda: "vLLM 0.41.0 is not a supported version" in gateway.log)
        assert ask(gateway).is_success


def test_a_port_in_use_is_reported_before_anything_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = [*COMMAND, TARGET, "--port", str(taken.getsockname()[1])]
        result = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Address already in use" in result.stderr
    assert "loading" not in result.stderr
