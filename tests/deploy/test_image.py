import json
import os
import shutil
import signal
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from draftgate.cli.main import COMMANDS
from tests import tiny
from tests.harness.site.forkserver import note_start

from . import standin
from .tools import Failed, background, eventually, free_port, run

pytestmark = [
    pytest.mark.deploy,
    pytest.mark.timeout(2400),
]

USER = 10001


@dataclass
class Container:
    buildah: standin.Buildah
    name: str

    def __post_init__(self):
        self.config = self.buildah.config(standin.IMAGE)
        self.root = Path(self.buildah("mount", self.name))
        self.undo = ExitStack()

    def run(self, *command, options=()):
        return self.buildah("run", *options, self.name, "--", *command)

    def start(self, *arguments, options=()):
        """As `docker run IMAGE arguments`."""
        return self.run(*self.config["Entrypoint"], *arguments, options=options)

    def healthy(self):
        try:
            self.run(*self.config["Healthcheck"]["Test"][1:])
        except Failed:
            return False
        return True

    def add(self, files):
        """Writes files until the end of the test."""
        for path, text in files.items():
            file = self.root / path.lstrip("/")
            for folder in reversed(file.parents):
                if not folder.exists():
                    folder.mkdir()
                    self.undo.callback(shutil.rmtree, folder)
            if file.exists():
                self.undo.callback(file.write_bytes, file.read_bytes())
            else:
                self.undo.callback(file.unlink)
            file.write_text(text)


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    # No skip, which would leave CI green with the image untested.
    assert os.geteuid() == 0, (
        "mmdebstrap needs root. To go without, add ARGS=\"-k 'not test_image'\""
    )
    folder = tmp_path_factory.mktemp("images")
    buildah = standin.open_store(folder)
    try:
        standin.build_base(buildah)
        standin.build_image(buildah)
        yield buildah
    finally:
        buildah("rm", "--all")
        shutil.rmtree(folder)


@contextmanager
def made_from(buildah, image):
    name = buildah("from", "--pull-never", standin.MOUNT, image)
    try:
        yield Container(buildah, name)
    finally:
        buildah("rm", name)


@pytest.fixture(scope="module")
def shared_container(buildah):
    with made_from(buildah, standin.IMAGE) as container:
        yield container


@pytest.fixture
def container(shared_container):
    """One container, cleaned after each test: under vfs, a new one is a whole copy."""
    with shared_container.undo:
        yield shared_container
    written = ["/cache", "/home/draftgate", "/tmp"]
    shared_container.run("find", *written, "-mindepth", "1", "-delete", options=["--user=root"])


def test_the_image_adds_draftgate_and_changes_no_package_of_its_base(buildah, container):
    freeze = ("python3", "-m", "pip", "list", "--format=freeze")
    with made_from(buildah, standin.BASE) as base:
        before = set(base.run(*freeze).split())
    after = set(container.run(*freeze).split())
    assert any(line.startswith("vllm") for line in before)
    assert before <= after
    assert any(line.startswith("draftgate==") for line in after - before)


def test_the_trainer_imports_in_the_image(container):
    code = "from draftgate.training.trainer import launch; print(launch.train.__name__)"
    assert container.run(
        "sh", "-c", 'PYTHONPATH=$DRAFTGATE_TRAINER_PATH python3 -c "$0"', code
    ).endswith("train")


@pytest.mark.parametrize("user", [[], ["--user=1234:1234"]], ids=["its own", "any other"])
def test_the_user_is_not_root_and_can_write_to_the_caches_alone(container, user):
    script = """
        test "$(id -u)" != 0
        for folder in "$HOME/.config" "$HF_HOME" "$VLLM_CACHE_ROOT" "$TRITON_CACHE_DIR"
        do mkdir "$folder"; done
        python3 -c 'import getpass; print(getpass.getuser())'
        find /opt/draftgate /usr/local/bin -writable
    """
    assert container.run("sh", "-ec", script, options=user) == "draftgate"


def test_the_image_serves_as_its_user_and_drains_on_sigterm(container, tmp_path):
    for name in ("target", "eagle3"):
        shutil.copytree(tiny.checkpoint(name), container.root / "models" / name)
    container.run("chmod", "-R", "a+rX", "/models", options=["--user=root"])
    port = free_port()
    model = {
        "model": "/models/target",
        "drafter": {"method": "eagle3", "model": "/models/eagle3"},
        "engine": tiny.ENGINE,
    }
    config = {"server": {"port": port}, "models": {"tiny": model}}
    container.add({"/etc/draftgate.yaml": yaml.safe_dump(config)})
    assert not container.healthy()
    note_start()

    # A chroot shares this machine's network, so the flag overrides the image's address.
    assert "DRAFTGATE_SERVER_HOST=0.0.0.0" in container.config["Env"]
    command = [*container.config["Entrypoint"], "--config=/etc/draftgate.yaml", "--host=127.0.0.1"]
    buildah = container.buildah
    with (
        background(
            tmp_path / "log",
            *buildah.command,
            "run",
            container.name,
            "--",
            *command,
            env=buildah.env,
        ) as runner,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        eventually(lambda: client.get("/live").is_success, runner)
        [init] = [p for p in psutil.Process(runner.pid).children(True) if p.name() == "tini"]
        try:
            assert not container.healthy()
            eventually(lambda: client.get("/ready").is_success, runner, seconds=600)
            assert container.healthy()
            processes = init.children(recursive=True)
            assert {process.uids().effective for process in [init, *processes]} == {USER}

            request = {"prompt": "a", "max_tokens": 300, "temperature": 0, "stream": True}
            with client.stream("POST", "/v1/completions", json=request) as stream:
                init.send_signal(signal.SIGTERM)
                events = [line[6:] for line in stream.iter_lines() if line.startswith("data: {")]
            text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
            assert text == tiny.greedy_text("a", 300)
            assert runner.wait(60) == 0
            eventually(lambda: not any(process.is_running() for process in processes))
        finally:
            if init.is_running():
                init.terminate()


def test_a_rocm_build_with_no_gpu_names_the_flag_to_add(container):
    if Path("/dev/kfd").exists():
        pytest.skip("this machine has an AMD GPU")
    metadata = "Metadata-Version: 2.1\nName: vllm\nVersion: 0.35.0+rocm101\n"
    container.add({f"{standin.SITE}/vllm-0.35.0+rocm101.dist-info/METADATA": metadata})
    with pytest.raises(Failed, match="add `--device /dev/kfd --device /dev/dri`"):
        container.start("/models/any", "--host=127.0.0.1", "--port=0")


def test_quarks_plugin_is_there_and_a_misspelt_flag_still_fails_the_check(container):
    code = (
        "from importlib.metadata import entry_points;"
        "print(*entry_points(group='vllm.general_plugins').names)"
    )
    assert "quark_online_quant" in container.run("python3", "-c", code).split()
    with pytest.raises(Failed, match=r"--max-model-lenn\. Did you mean --max-model-len\?"):
        container.start("check", "/models/any", "--max-model-lenn=5")


def test_another_command_can_be_named_first(container):
    assert "Qwen/Qwen3-8B" in container.start("recipes")
    for command in COMMANDS:
        assert f"usage: draftgate {command}" in container.start(command, "--help")


def test_the_gpu_tests_are_in_the_image_and_fail_with_no_gpu(container):
    with pytest.raises(Failed, match="is a CPU build, and uses no GPU"):
        container.start("test-gpu")
    listed = container.start("test-gpu", "ARGS=--rehearse --collect-only -q")
    assert "test_dflash_learns" in listed and "error" not in listed.splitlines()[-1]


def test_a_cache_that_is_closed_to_the_user_is_named(container):
    (container.root / "cache/huggingface").mkdir(0o755)
    with pytest.raises(Failed, match=f"user {USER} cannot write to /cache/huggingface"):
        container.start("--config=/absent.yaml")


def test_aiter_gets_a_writable_twin_and_path_only_open_folders(container):
    """A script in draftgate's place reports what the entrypoint hands on."""
    report = """#!/bin/sh -e
        touch "$AITER_JIT_DIR/new.so" "$FLYDSL_RUNTIME_CACHE_DIR/kernel.lock"
        readlink "$AITER_JIT_DIR/prebuilt.so"
        echo "$PATH"
    """
    jit = f"{standin.SITE}/aiter/jit"
    files = [
        f"{standin.SITE}/aiter/__init__.py",
        f"{jit}/prebuilt.so",
        f"{jit}/flydsl_cache/kernel.lock",
    ]
    container.add(dict.fromkeys(files, "") | {"/usr/local/bin/draftgate": report})
    for _ in ("a start", "a restart"):
        prebuilt, path = container.start().split()
        assert prebuilt == f"{jit}/prebuilt.so"
        assert path.startswith("/usr/local/sbin:")


def test_aiters_kernels_are_kept_in_the_cache_for_the_same_versions_only(container):
    builds = """#!/bin/sh -e
        cd "$AITER_JIT_DIR"
        test -e new.so && cat new.so flydsl_cache/k/1.pkl ~/.aiter/build/pa/lib.so && ls -R && exit
        mkdir -p flydsl_cache/k ~/.aiter/build/pa
        for file in new.so flydsl_cache/k/1.pkl flydsl_cache/k/1.lock ~/.aiter/build/pa/lib.so; do
            printf kept > $file
        done
        before=$(find /cache/aiter -name lib.so 2>/dev/null | wc -l)
        for _ in $(seq 600); do
            test "$(find /cache/aiter -name lib.so 2>/dev/null | wc -l)" -gt "$before" && break
            sleep 0.1
        done
        echo built
    """
    files = [f"{standin.SITE}/aiter/__init__.py", f"{standin.SITE}/aiter/jit/prebuilt.so"]
    container.add(dict.fromkeys(files, "prebuilt") | {"/usr/local/bin/draftgate": builds})

    def new_pod(version):
        metadata = f"Metadata-Version: 2.1\nName: amd-aiter\nVersion: {version}\n"
        container.add({f"{standin.SITE}/amd_aiter-0.dist-info/METADATA": metadata})
        shutil.rmtree(container.root / "home/draftgate/.aiter", ignore_errors=True)
        return container.start()

    assert new_pod("0.1.1") == "built"
    found = new_pod("0.1.1")
    assert found.startswith("kept" * 3)
    assert "1.lock" not in found
    assert new_pod("0.1.2") == "built"
    kept = container.root / "cache/aiter"
    assert sorted(folder.name[:5] for folder in kept.iterdir()) == ["0.1.1", "0.1.2"]
    assert not list(kept.rglob("prebuilt.so"))


def test_an_orphan_is_reaped(container):
    orphan_one = """#!/bin/sh -e
        orphan=$(sh -c 'sleep 1 >/dev/null & echo $!')
        cat "/proc/$(awk '/PPid/ {print $2}' "/proc/$orphan/status")/comm"
        for _ in $(seq 100); do test -e "/proc/$orphan" || exit 0; sleep 0.1; done
        exit 1
    """
    container.add({"/usr/local/bin/draftgate": orphan_one})
    assert container.start() == "tini"


# In the gateway's place: listens, and runs the health check against itself.
LISTENER = """#!/usr/bin/env python3
import socket, ssl, subprocess, sys, threading
from http.server import BaseHTTPRequestHandler

class Ready(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200 if self.path == "/ready" else 404)
        self.end_headers()

if sys.argv[2] == "uds":
    listener = socket.create_server("/tmp/gateway.sock", family=socket.AF_UNIX)
else:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/etc/gateway.pem")
    listener = context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True)

def answer():
    while True:
        try:
            Ready(*listener.accept(), None)
        except ssl.SSLError:
            pass

threading.Thread(target=answer, daemon=True).start()
print(subprocess.call(sys.argv[3:]))
"""


@pytest.mark.parametrize("transport", ["tls", "uds"])
def test_the_health_check_finds_a_gateway_behind_tls_or_on_a_socket(container, transport):
    pem = run("openssl", "req", "-x509", "-nodes", "-subj=/CN=llm.example", "-keyout=/dev/stdout")
    container.add({"/usr/local/bin/draftgate": LISTENER, "/etc/gateway.pem": pem})
    assert container.start(transport, *container.config["Healthcheck"]["Test"][1:]) == "0"
