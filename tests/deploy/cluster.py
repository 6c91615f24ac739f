"""A real Kubernetes control plane on loopback. It has no kubelet: pods are placed, never run."""

import json
import os
import secrets
import ssl
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from .tools import background, eventually, free_port, run


@dataclass
class Cluster:
    api: httpx.Client
    kubeconfig: Path

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self.api.request(method, path, json=body, headers={"Content-Type": kind})
        assert response.is_success, response.text
        return response.json()

    def helm(self, namespace, *arguments, values=None):
        given = ["--values=-"] if values else []
        where = [f"--kubeconfig={self.kubeconfig}", f"--namespace={namespace}"]
        return run("helm", *arguments, *where, *given, input=json.dumps(values))

    def define(self, group, version, kind):
        """Registers a custom kind that takes any fields, unless DRAFTGATE_TEST_CRDS defines it."""
        plural = f"{kind.lower()}s"
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served | {"schema": {"openAPIV3Schema": anything}}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        folder = os.environ.get("DRAFTGATE_TEST_CRDS")
        if folder and (file := Path(folder, f"{plural}.yaml")).exists():
            definition = yaml.safe_load(file.read_text())
        elif group.endswith(".k8s.io"):
            definition["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved"}
        self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        eventually(lambda: self.api.get(f"/apis/{group}/{version}/{plural}").is_success)


@contextmanager
def control_plane(folder):
    store, peer, port = free_port(), free_port(), free_port()
    token, key, kubeconfig = secrets.token_hex(), folder / "accounts.key", folder / "kubeconfig"
    server, certificate = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
    run("openssl", "genrsa", "-out", key, 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "clusters": [
            {
                "name": "test",
                "cluster": {"server": server, "certificate-authority": str(certificate)},
            }
        ],
    }
    kubeconfig.touch(0o600)
    kubeconfig.write_text(json.dumps(config))

    with ExitStack() as stack:

        def start(name, *arguments):
            return stack.enter_context(background(folder / f"{name}.log", name, *arguments))

        start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls=http://127.0.0.1:{store}",
            f"--advertise-client-urls=http://127.0.0.1:{store}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        )
        apiserver = start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/24",
            # With no kubelet, a node would stay tainted as not ready.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        eventually((folder / "apiserver.key").exists, apiserver)
        trust = ssl.create_default_context(cafile=certificate)
        headers = {"Authorization": f"Bearer {token}"}
        api = httpx.Client(base_url=server, verify=trust, headers=headers, timeout=30)
        stack.enter_context(api)
        eventually(lambda: api.get("/readyz").is_success, apiserver, seconds=120)
        common = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        controllers = (
            "deployment,replicaset,statefulset,disruption,resourceclaim-controller,"
            "serviceaccount,garbagecollector,pvc-protection"
        )
        start("kube-controller-manager", *common, f"--controllers={controllers}")
        start("kube-scheduler", *common)
        yield Cluster(api, kubeconfig)
