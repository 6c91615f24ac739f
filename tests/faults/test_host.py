"""Faults of the host: its readers, its disks, its descriptors and its signals."""

import contextlib
import http.client
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests import harness
from tests.faults.support import (
    COMMAND,
    DRAFTERS,
    TARGET,
    ask,
    events,
    in_flight,
    model,
    serve,
    wait_state,
)
from tests.harness import wait_for

NO_RESTARTS = {"crash": 0, "stall": 0, "swap": 0}
BLOCKED = "the host blocks the restart"
# Its access line takes 3.6 kB.
LONG_PATH = "/" + "\N{WATER WAVE}" * 299


def dropped(gateway, log):
    return gateway.metrics().get("draftgate_log_lines_dropped_total", log=log)


def full_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    return reader, writer


@contextlib.contextmanager
def writing_to(folder, *args, **streams):
    """A gateway that is found without its log. Streams that are not given go to that log."""
    path, log = folder / "s", folder / "gateway.log"
    words = [*COMMAND, TARGET, "--uds", path, "--log-dir", folder / "logs", *args]
    with log.open("wb") as file:
        streams = {"stdout": file, "stderr": file, **streams}
        process = subprocess.Popen(words, env=harness.environment(), **streams)
    gateway = harness.Gateway(process, log)
    transport = httpx.HTTPTransport(uds=str(path))
    try:
        with httpx.Client(transport=transport, base_url="http://g", timeout=60) as gateway.http:
            yield gateway
    finally:
        process.kill()
        process.wait()


def test_a_reader_that_has_stopped_blocks_neither_start_nor_requests_nor_exit(tmp_path):
    reader, writer = full_pipe()
    with (
        os.fdopen(reader),
        os.fdopen(writer),
        writing_to(tmp_path, stdout=writer, stderr=writer) as gateway,
    ):
        gateway.wait_ready(60)
        for _ in range(320):
            assert gateway.http.get(LONG_PATH).status_code == 404
        gateway.engines()[0].kill()
        assert ask(gateway).is_success
        assert dropped(gateway, "stdout") > 0
        assert dropped(gateway, "stderr") > 0
        gateway.process.terminate()
        assert gateway.process.wait(60) == 0


def test_a_failed_start_still_exits_when_nobody_reads_why(tmp_path):
    reader, writer = full_pipe()
    flags = ("--log-dir", os.devnull)
    with (
        os.fdopen(reader),
        os.fdopen(writer),
        writing_to(tmp_path, *flags, stderr=writer) as gateway,
    ):
        assert gateway.process.wait(60) == 2


def test_a_closed_pipe_is_named_and_serving_goes_on(tmp_path):
    with writing_to(tmp_path, stdout=subprocess.PIPE) as gateway:
        gateway.process.stdout.close()
        gateway.wait_ready(60)
        wait_for(lambda: "for standard output are dropped" in gateway.log)
        assert "Broken pipe" in gateway.log
        assert ask(gateway).is_success
        assert dropped(gateway, "stdout") > 0
        assert dropped(gateway, "stderr") == 0
        gateway.process.terminate()
        assert gateway.process.wait(60) == 0


def socket_folder(gateway):
    return Path(gateway.engines()[0].cmdline()[-1]).parent


def test_no_request_is_lost_with_the_socket_folder():
    with serve() as gateway:
        folder = socket_folder(gateway)
        shutil.rmtree(folder)
        with in_flight(gateway, 8, max_tokens=10, delay=0.05) as requests:
            assert [request.result().status_code for request in requests] == [200] * 8
        wait_for(lambda: f"{folder} was removed" in gateway.log)
        assert folder.stat().st_mode & 0o777 == 0o700
        assert gateway.model()["restarts"] == NO_RESTARTS
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
        assert not folder.exists()


def test_a_folder_removed_during_the_load_is_made_again(tmp_path):
    engine = {"journal": str(tmp_path / "began"), "wait_for": str(tmp_path / "go")}
    with serve(engine=engine, wait="listening") as gateway:
        wait_for((tmp_path / "began").exists)
        shutil.rmtree(folder := socket_folder(gateway))
        wait_for(folder.exists)
        (tmp_path / "go").touch()
        gateway.wait_ready(60)
        assert ask(gateway).is_success


@contextlib.contextmanager
def limited(gateway, kind, soft):
    process = psutil.Process(gateway.process.pid)
    before = process.rlimit(kind)
    process.rlimit(kind, (soft, before[1]))
    try:
        yield
    finally:
        process.rlimit(kind, before)


def connect(gateway):
    url = httpx.URL(gateway.url)
    return socket.create_connection((url.host, url.port), timeout=60)


def test_a_crowd_past_the_descriptor_limit_gets_answers_or_503s():
    def one(_):
        client = http.client.HTTPConnection(gateway.url.removeprefix("http://"), timeout=60)
        with contextlib.closing(client):
            client.request("POST", "/v1/completions", json.dumps({"max_tokens": 5, "delay": 0.1}))
            response = client.getresponse()
            return response.status, json.load(response).get("error", {}).get("code")

    with serve() as gateway:
        limit = psutil.Process(gateway.process.pid).num_fds() + 10
        with limited(gateway, resource.RLIMIT_NOFILE, limit), ThreadPoolExecutor(60) as pool:
            idle = [connect(gateway) for _ in range(12)]
            wait_for(lambda: "No file descriptors are left" in gateway.log)
            assert httpx.get(f"{gateway.url}/live", trust_env=False, timeout=60).is_success
            outcomes = pool.map(one, range(60))
            for connection in idle:
                connection.close()
            assert set(outcomes) <= {(200, None), (503, "out_of_descriptors")}
            wait_for(lambda: ask(gateway).is_success)
        assert f"the limit is {limit}" in gateway.log
        assert "ulimit -n" in gateway.log
        assert gateway.model()["restarts"] == NO_RESTARTS
        assert "Traceback" not in gateway.log


def test_with_no_descriptor_at_all_clients_wait_and_a_busy_engine_is_not_blamed():
    with serve(stall_timeout=2) as gateway:
        # The watchdog looks at the engine's CPU time, which takes a descriptor.
        with in_flight(gateway, act="compile", seconds=4) as [slow]:
            wait_for(lambda: gateway.metrics().get("vllm:num_requests_running"))
            with limited(gateway, resource.RLIMIT_NOFILE, 3):
                waiting = connect(gateway)
                waiting.sendall(b"GET /live HTTP/1.1\r\nHost: g\r\n\r\n")
                assert slow.result().is_success
        with waiting:
            assert waiting.recv(12) == b"HTTP/1.1 200"
        assert gateway.model()["restarts"] == NO_RESTARTS


def comes_back_whole(gateway):
    view = wait_state(gateway, "ready")
    assert (view["drafter"], view["fallback"], view["restarts"]["crash"]) == ("first", False, 1)
    assert ask(gateway).is_success


def blocked_again_and_again(gateway):
    """The log repeats itself only after more tries than max_restarts allows."""
    wait_for(lambda: gateway.log.count(BLOCKED) >= 2, 60)


def restartable(env=None, **settings):
    env = {"FIRST_BACKOFF": "0.005", **(env or {})}
    return serve(drafters=DRAFTERS, max_restarts=1, env=env, **settings)


def test_a_restart_waits_for_descriptors():
    with restartable() as gateway:
        [engine] = gateway.engines()
        with limited(gateway, resource.RLIMIT_NOFILE, 3):
            engine.kill()
            blocked_again_and_again(gateway)
        assert "Too many open files" in gateway.log
        comes_back_whole(gateway)


def test_a_restart_waits_for_tmpdir():
    # A longer path would not be used for sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        (tmpdir := Path(parent, "t")).mkdir()
        with restartable({"TMPDIR": str(tmpdir)}) as gateway:
            [engine] = gateway.engines()
            with limited(gateway, resource.RLIMIT_FSIZE, 0):  # No file can grow, as on a full disk.
                engine.kill()
                wait_for(lambda: "cannot launch it" in (gateway.model()["last_error"] or ""))
                assert "writable TMPDIR" in gateway.model()["last_error"]
            comes_back_whole(gateway)
            assert len(list(tmpdir.iterdir())) == 1
            assert len(list(gateway.log_path.parent.glob("logs/*"))) == 2


def test_a_restart_waits_while_the_engine_finds_its_disk_full(tmp_path):
    full = tmp_path / "full"
    engine = {"fail_if": str(full), "fail_with": "OSError: [Errno 28] No space left on device"}
    with restartable(engine=engine) as gateway:
        full.touch()
        gateway.engines()[0].kill()
        blocked_again_and_again(gateway)
        assert "No space left on device. Make room" in gateway.log
        full.unlink()
        comes_back_whole(gateway)


def test_an_engine_with_no_log_file_serves_and_its_failure_has_a_cause(tmp_path):
    drafters = {
        "first": DRAFTERS["first"],
        "bad": {**DRAFTERS["first"], "engine": {"fail_if": "/"}},
    }
    with serve(drafters=drafters) as gateway:
        shutil.rmtree(logs := gateway.log_path.with_name("logs"))
        logs.touch()  # Not even root can make a file in this.
        assert "ValueError: bad weights" in gateway.change("m", drafter="bad").text
        assert ask(gateway).is_success
        wait_for(lambda: "runs without a log file" in gateway.log)
        assert dropped(gateway, "engine") == 1


def test_an_engine_serves_when_its_log_fills_the_disk():
    with restartable(engine={"chatter": 3000}) as gateway:
        with limited(gateway, resource.RLIMIT_FSIZE, 200_000):
            gateway.engines()[0].kill()
            assert ask(gateway).is_success
            wait_for(lambda: dropped(gateway, "engine") == 1000)
        comes_back_whole(gateway)


def test_sighup_with_the_same_config_changes_nothing():
    with serve() as gateway, in_flight(gateway, stream=True, max_tokens=10, delay=0.05) as [stream]:
        for count in (1, 2):
            gateway.process.send_signal(signal.SIGHUP)
            wait_for(lambda: gateway.log.count("Reload done") == count)  # noqa: B023
        assert len(events(stream.result())) == 11
        assert ask(gateway).is_success
        assert gateway.model()["restarts"] == NO_RESTARTS


def test_an_engine_that_ends_with_status_0_is_given_a_cause(tmp_path):
    causes = {
        "EngineDeadError: EngineCore encountered an issue": "EngineCore died",
        "ValidationError: 2 validation errors for ChatCompletionStreamResponse": "EngineCore died",
        "RuntimeError: HIP error: illegal address": "RuntimeError: HIP error",
    }
    with serve(max_restarts=9) as gateway:
        for number, (said, cause) in enumerate(causes.items()):
            tries = str(tmp_path / str(number))
            assert ask(gateway, act={"exit_saying": said}, tries=tries, times=1).is_success
            assert cause in gateway.model()["last_error"]
        act = {"exit_saying": "ValueError: later", "reporting": {"kind": "signal", "cause": ""}}
        assert ask(gateway, act=act, tries=str(tmp_path / "signal"), times=1).is_success
        assert "got SIGTERM or SIGINT" in gateway.model()["last_error"]


def test_models_that_reach_one_gpu_by_any_setting_start_in_turn(tmp_path):
    journal = tmp_path / "journal"
    engine = {"gpu_memory_utilization": 0.2, "journal": str(journal), "load_seconds": 0.3}
    models = {
        "hip": model(engine=engine, env={"HIP_VISIBLE_DEVICES": "3"}),
        "cuda": model(engine=engine, env={"CUDA_VISIBLE_DEVICES": "3"}),
        "ids": model(engine={**engine, "device_ids": [1]}),
        "devices": model(engine=engine, devices=[1]),
    }
    with serve(models=models, env={"AS_ON_GPUS": "1", "CUDA_VISIBLE_DEVICES": "2,3"}):
        assert journal.read_text().split() == ["begin", "end"] * 4
