"""Runs the real `draftgate serve` command for a test."""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

import draftgate
from draftgate.config.vllm.versions import OLDEST
from scripts import rigs
from tests.harness.mode import ON_A_GPU
from tests.harness.site.forkserver import fork_gateway

ROOT = Path(__file__).parents[2]
ADMIN_KEY = "test-admin-key"
COMMAND = (sys.executable, "-m", "draftgate", "serve")
OWN_SETTINGS = {
    "DRAFTGATE_ADMIN_KEY": ADMIN_KEY,
    "DRAFTGATE_PEER_KEY": "test-peer-key",
    "DRAFTGATE_SERVER_ENGINE_LOG": "file",
}
COLD = {"TEST_COLD_START": "1"}
"""For `env`: each process is started as a user's is, and is no fork of `site/forkserver.py`."""


def environment(vllm=OLDEST, **extra):
    """The environment of a served process: no settings of the developer's, and the chosen vLLM."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("DRAFTGATE_", "VLLM_API_KEY"))}
    if trainer := os.environ.get("DRAFTGATE_TRAINER_PATH"):  # The image's.
        env["DRAFTGATE_TRAINER_PATH"] = trainer
    own = COLD if ON_A_GPU else rigs.environment(vllm)
    paths = [each.get("PYTHONPATH") for each in (extra, own, env)]
    if "TEST_RUN_FOLDER" in env:  # Under pytest. A benchmark's processes are as a user's.
        paths.append(str(ROOT / "tests/harness/site"))
        # More threads would only wait for each other, and for other tests.
        env |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
    return env | own | extra | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths)))}


def key_file(folder, *tenants):
    """For `env`: a key for each, which `key_of` sends."""
    (file := folder / "keys").write_text("".join(f"{name}-secret {name}\n" for name in tenants))
    return {"DRAFTGATE_API_KEY_FILE": str(file)}


def key_of(tenant):
    return {"Authorization": f"Bearer {tenant}-secret"}


def site(folder, code):
    """For `env`: code that runs first in each of the server's processes."""
    (folder / "test_site.py").write_text(code)
    return {"TEST_SITE": str(folder / "test_site.py")}


def probe(name, vllm, given=None, cwd=ROOT, **env):
    """What a module of `tests.real` prints last, in a process like an engine's. JSON both ways."""
    env = environment(vllm, PYTHONPATH=str(Path(draftgate.__file__).parent / "engine/site"), **env)
    command = [sys.executable, "-m", f"tests.real.{name}"]
    options = {"input": json.dumps(given), "capture_output": True, "text": True}
    done = subprocess.run(command, env=env, cwd=cwd, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def wait_for(condition, timeout=30):
    """The condition's first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(0.05 if waited < 2 else 0.1)
    return value


def node_flags(count=2):
    """For every node of a new group on loopback. Nothing listens on its two ports."""
    while True:
        # Below the ports that the kernel hands out, which any connection might take meanwhile.
        port = random.SystemRandom().randrange(20_000, 30_000)
        with contextlib.suppress(OSError), socket.socket() as one, socket.socket() as other:
            one.bind(("127.0.0.1", port))
            other.bind(("127.0.0.1", port + 1))
            return ("--nnodes", count, "--master-addr", "127.0.0.1", "--master-port", port)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _group(process):
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(process.pid)
    return None


def _is_engine(child):
    with contextlib.suppress(psutil.NoSuchProcess):  # It may end between the two looks.
        return is_alive(child) and "draftgate-keeper" not in child.cmdline()
    return False


def torch_address(process):
    """Where it has loaded torch. A fork keeps the place, and a new interpreter draws its own."""
    return next(m.addr for m in process.memory_maps(grouped=False) if "libtorch_cpu" in m.path)


def _parsed(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


class Metrics:
    def __init__(self, text):
        self.text = text

    @property
    def samples(self):
        return _parsed(self.text)

    def values(self, name, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        # Tests poll, and parsing a whole page would cost more than the engine's work.
        lines = re.findall(rf"^{re.escape(name)}[ {{].*\n", self.text, re.MULTILINE)
        return [s.value for s in _parsed("".join(lines)) if wanted <= s.labels.items()]

    def get(self, name, **labels):
        """The sum of the matching samples, or None if there are none."""
        values = self.values(name, **labels)
        return sum(values) if values else None


class Gateway:
    def __init__(self, process, log_path):
        self.process, self.log_path = process, log_path
        self.url = self.http = None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def connect(self, verify=True):
        self.url = self._until(lambda: re.search(r"Listening on (http\S+)", self.log), 120)[1]
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False, verify=verify)

    def wait_ready(self, timeout=600):
        self._until(lambda: self.http.get("/ready").is_success, timeout)

    def _until(self, condition, timeout):
        def check():
            assert self.process.poll() is None, f"the server ended:\n{self.log}"
            with contextlib.suppress(httpx.TransportError):
                return condition()

        return wait_for(check, timeout)

    def client(self, api_key="none"):
        import openai  # Slow, and few tests need it.

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def complete(self, prompt, max_tokens=32, **fields):
        """A greedy completion's JSON."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **fields}
        response = self.http.post("/v1/completions", json=body)
        assert response.is_success, response.text
        return response.json()

    def text(self, prompt, max_tokens=32, **fields):
        return self.complete(prompt, max_tokens, **fields)["choices"][0]["text"]

    def metrics(self):
        return Metrics(self.admin("/metrics", "GET").raise_for_status().text)

    def model(self, name=None):
        """A model's entry in /admin/models."""
        response = self.http.get("/admin/models", headers={"Authorization": f"Bearer {ADMIN_KEY}"})
        return next(m for m in response.json()["models"] if name in (None, m["name"]))

    def change(self, name, wait=True, **change):
        """The response to PUT /admin/models/{name}/drafter."""
        return self.http.put(
            f"/admin/models/{name}/drafter",
            params={"wait": wait},
            json=change,
            headers={"Authorization": f"Bearer {ADMIN_KEY}"},
        )

    def admin(self, route, method="POST", json=None, **params):
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        return self.http.request(method, route, params=params, json=json, headers=headers)

    def rewrite(self, config):
        text = config if isinstance(config, str) else yaml.safe_dump(config, sort_keys=False)
        self.log_path.with_name("config.yaml").write_text(text, encoding="utf-8")

    def reload(self, config, **params):
        self.rewrite(config)
        return self.admin("/admin/reload", **{"wait": True, **params})

    def descendants(self):
        """With the forked engines, which have only joined the groups of its children."""
        found = psutil.Process(self.process.pid).children(recursive=True)
        groups = {_group(process) for process in found} - {os.getpgrp(), None}
        return list({*found, *(p for p in psutil.process_iter() if _group(p) in groups)})

    def engines(self):
        children = psutil.Process(self.process.pid).children()
        return list(filter(_is_engine, children))

    def ask_engine(self, engine, route):
        path = Path(engine.cmdline()[-1]).with_name("engine.sock")
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(path))) as http:
            return http.get(f"http://engine{route}").json()

    def engine_core(self):
        return next(p for p in self.descendants() if is_alive(p) and "EngineCor" in p.name())


class _Adopted(subprocess.Popen):
    """A child that another process has forked."""

    def _execute_child(self, pid, *_):
        self.pid, self._child_created = pid, True


def _start(words, env, log):
    if words[1] == "-m" and "TEST_RUN_FOLDER" in env and not COLD.keys() & env.keys():
        return _Adopted(fork_gateway(words[2:], env, ROOT, log))
    return subprocess.Popen(words, env=env, stdout=log, stderr=log, cwd=ROOT)


@contextlib.contextmanager
def serve(config=None, *args, env=None, wait="ready", command=COMMAND, verify=True, vllm=OLDEST):
    """Serve a config (a dict) and/or flags. `wait` is "ready", "listening" or None."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        words = [*command, *map(str, args), "--port", "0", "--log-dir", str(folder / "logs")]
        if config is not None:
            text = yaml.safe_dump(config, sort_keys=False)
            (folder / "config.yaml").write_text(text, encoding="utf-8")
            words += ["--config", str(folder / "config.yaml")]
        with (folder / "gateway.log").open("wb") as log:
            full_env = environment(vllm, **{**OWN_SETTINGS, **(env or {})})
            process = _start(words, full_env, log)
        gateway = Gateway(process, folder / "gateway.log")
        try:
            if wait:
                gateway.connect(verify)
            if wait == "ready":
                gateway.wait_ready()
            yield gateway
        except Exception:
            print(gateway.log[-6000:])
            for engine_log in sorted(folder.glob("logs/*")):
                print(engine_log.name, engine_log.read_text(errors="replace")[-6000:], sep="\n")
            raise
        finally:
            if gateway.http:
                gateway.http.close()
            # Its engines go with it, as the tests of supervision show.
            process.kill()
            process.wait()
