"""Runs the programs that scripts/deploy_tools.sh installs."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "helm" / "draftgate"
PATH = os.pathsep.join([str(ROOT / ".cache/tools/bin"), os.environ["PATH"], "/usr/sbin"])

MINIMAL = {
    "image": {"repository": "registry.example/draftgate"},
    "models": {"qwen": {"model": "Qwen/Qwen3-8B"}},
}
EVERYTHING = MINIMAL | {
    "secrets": {key: {"name": "keys"} for key in ("hubToken", "apiKey", "adminKey")},
    "cache": {"persistent": True, "accessMode": "ReadWriteMany", "storageClass": "nfs"},
    "ingress": {"enabled": True, "host": "llm.example", "className": "nginx", "tlsSecret": "tls"},
    "serviceMonitor": {"enabled": True, "tlsConfig": {"serverName": "llm.example"}},
    "prometheusRule": {"enabled": True, "labels": {"release": "monitoring"}},
    "grafanaDashboard": {"enabled": True},
    "podDisruptionBudget": {"enabled": True},
    "networkPolicy": {"enabled": True, "egress": [{"ports": [{"port": 443}]}]},
    "autoscaling": {"enabled": True, "prometheusAddress": "http://prometheus.example:9090"},
}
FLEET = EVERYTHING | {
    "models": {"qwen": {"model": "Qwen/Qwen3-8B", "capture": "/data/traffic"}},
    "data": {"persistent": True},
    "job": {"enabled": True, "args": ["--minutes", 5]},
    "inferencePool": {"enabled": True, "endpointPicker": {"name": "picker"}},
    "extraObjects": ["apiVersion: v1\nkind: Secret\nmetadata: {name: '{{ .Release.Name }}'}"],
    "commonLabels": {"team": "ml"},
    "extraPorts": [{"name": "kv", "containerPort": 5557}],
    "service": {"labels": {"tier": "gpu"}, "extraPorts": [{"name": "kv", "port": 5557}]},
    "lifecycle": {"postStart": {"exec": {"command": ["true"]}}},
    "readinessProbe": {"initialDelaySeconds": 3},
}
SEVERAL_NODES = EVERYTHING | {
    "models": {"big": {"model": "a/big", "engine": {"nnodes": 2, "tensor-parallel-size": 16}}},
    "inferencePool": FLEET["inferencePool"],
}


class Failed(AssertionError):
    """A program exited with an error; the message is its output."""


def program(name):
    return shutil.which(name, path=PATH) or pytest.fail(f"no {name}: run scripts/deploy_tools.sh")


def run(name, *arguments, env=None, timeout=120, **options):
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        env=os.environ | (env or {}),
        timeout=timeout,
        capture_output=True,
        text=True,
        **options,
    )
    if done.returncode:
        raise Failed(done.stdout + done.stderr)
    return done.stdout


@contextmanager
def background(log, name, *arguments, env=None):
    command = [program(name), *map(str, arguments)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | (env or {}), stdout=output, stderr=output
        )
    process.log = log
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, process=None, seconds=60):
    """The first true value of `condition`. Fails early if `process` exits."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and (process is None or process.poll() is None):
        try:
            if value := condition():
                return value
        except httpx.TransportError:
            pass
        time.sleep(0.2)
    pytest.fail(f"it never happened\n{process.log.read_text()[-6000:] if process else ''}")


def render(values, *arguments, **options):
    """The chart's manifests by template name, for a release in the namespace `serving`."""
    return dict(render_all(values, *arguments, **options))


def render_all(values, *arguments, release="llm", chart=CHART):
    command = ["template", release, chart, "--namespace=serving", "--values=-", *arguments]
    output = run("helm", *command, input=json.dumps(values))
    documents = output.split("---\n# Source: ")[1:]
    return [(Path(d.split()[0]).stem, yaml.safe_load(d.partition("\n")[2])) for d in documents]


def templates(manifests):
    """Of a group's leader and of its followers."""
    group = manifests["leaderworkerset"]["spec"]["leaderWorkerTemplate"]
    return group["leaderTemplate"], group["workerTemplate"]


def pod_of(manifests):
    return manifests["deployment"]["spec"]["template"]["spec"]


def container_of(manifests):
    return pod_of(manifests)["containers"][0]
