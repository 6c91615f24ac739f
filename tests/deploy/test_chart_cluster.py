import pytest

from .cluster import control_plane
from .tools import CHART, FLEET, MINIMAL, SEVERAL_NODES, eventually, render

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def new_namespace(cluster, name, level="restricted"):
    """By default it admits only pods of Kubernetes' strictest security level."""
    labels = {"pod-security.kubernetes.io/enforce": level}
    cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    path = f"/api/v1/namespaces/{name}"
    eventually(lambda: cluster.api.get(f"{path}/serviceaccounts/default").is_success)
    return path


def set_ready(cluster, pod, ready):
    """What a kubelet reports of a running pod."""
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]}
    cluster.call("PATCH", f"{pod}/status", {"status": status})


def pods_in(cluster, namespace, count):
    def listed():
        pods = cluster.call("GET", f"{namespace}/pods")["items"]
        return len(pods) == count and pods

    return eventually(listed)


def test_an_upgrade_rolls_out_on_a_cluster_whose_only_gpu_is_taken(cluster):
    room = {"cpu": "8", "memory": "64Gi", "pods": "10", "amd.com/gpu": "1"}
    node = {
        "metadata": {"name": "mi300x"},
        "spec": {"taints": [{"key": "amd.com/gpu", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room},
    }
    cluster.call("POST", "/api/v1/nodes", node)
    pods = f"{new_namespace(cluster, 'rollout')}/pods"

    def placed(leaving=False):
        return [
            pod["metadata"]["name"]
            for pod in cluster.call("GET", pods)["items"]
            if pod["spec"].get("nodeName") and ("deletionTimestamp" in pod["metadata"]) == leaving
        ]

    def deployment():
        return cluster.call("GET", "/apis/apps/v1/namespaces/rollout/deployments/llm-draftgate")

    cluster.helm("rollout", "install", "llm", CHART, values=MINIMAL)
    [old] = eventually(placed)
    set_ready(cluster, f"{pods}/{old}", True)
    eventually(lambda: deployment()["status"].get("availableReplicas"))

    template = deployment()["spec"]["template"]
    cluster.helm("rollout", "upgrade", "llm", CHART, "--set=service.port=80", values=MINIMAL)
    assert deployment()["spec"]["template"] == template

    change = "--set=models.qwen.drafter=ngram"
    cluster.helm("rollout", "upgrade", "llm", CHART, change, values=MINIMAL)
    assert eventually(lambda: placed(leaving=True)) == [old]
    # What a kubelet does once the container has stopped.
    cluster.call("DELETE", f"{pods}/{old}?gracePeriodSeconds=0")
    assert eventually(placed) != [old]

    cluster.helm("rollout", "uninstall", "llm")
    eventually(lambda: not placed())


@pytest.fixture(scope="module")
def custom_kinds(cluster):
    cluster.define("monitoring.coreos.com", "v1", "ServiceMonitor")
    cluster.define("monitoring.coreos.com", "v1", "PrometheusRule")
    cluster.define("keda.sh", "v1alpha1", "ScaledObject")
    cluster.define("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet")
    cluster.define("inference.networking.k8s.io", "v1", "InferencePool")


def path_of(cluster, manifest):
    group = f"{'/api' if manifest['apiVersion'] == 'v1' else '/apis'}/{manifest['apiVersion']}"
    resources = cluster.call("GET", group)["resources"]
    plural = next(r["name"] for r in resources if r["kind"] == manifest["kind"])
    return f"{group}/namespaces/serving/{plural}/{manifest['metadata']['name']}"


@pytest.mark.usefixtures("custom_kinds")
def test_a_release_with_every_option_installs_upgrades_and_leaves_only_its_data(cluster):
    namespace = new_namespace(cluster, "serving")
    single, several = render(FLEET), render(SEVERAL_NODES)
    tester = single.pop("completion")
    del several["completion"]
    paths = {name: path_of(cluster, each) for name, each in (single | several).items()}
    assert set(paths) == {template.stem for template in CHART.glob("templates/*.yaml")}

    def present():
        return {name for name, path in paths.items() if cluster.api.get(path).is_success}

    def admit(pod):
        cluster.call("POST", f"{namespace}/pods?dryRun=All&fieldValidation=Strict", pod)

    cluster.helm("serving", "install", "llm", CHART, values=FLEET)
    assert present() == set(single)
    eventually(lambda: cluster.call("GET", f"{namespace}/pods")["items"])
    admit(tester)
    group = several["leaderworkerset"]["spec"]["leaderWorkerTemplate"]
    for pod in (
        single["job"]["spec"]["template"],
        group["leaderTemplate"],
        group["workerTemplate"],
    ):
        admit(pod | {"metadata": pod["metadata"] | {"name": "pod"}})

    changes = "--set=ingress.enabled=false,job.out=/data/run-2"
    cluster.helm("serving", "upgrade", "llm", CHART, changes, values=FLEET)
    assert present() == set(single) - {"ingress", "job"}
    assert len(cluster.call("GET", paths["job"].rpartition("/")[0])["items"]) == 1

    cluster.helm("serving", "upgrade", "llm", CHART, "--set=job.schedule=@daily", values=FLEET)
    scheduled = render(FLEET | {"job": FLEET["job"] | {"schedule": "@daily"}})["job"]
    cluster.call("PATCH", f"{path_of(cluster, scheduled)}?fieldValidation=Strict", scheduled)

    cluster.helm("serving", "upgrade", "llm", CHART, values=SEVERAL_NODES)
    assert present() == {*several, "data"}
    for name in ("leaderworkerset", "inferencepool"):
        cluster.call("PATCH", f"{paths[name]}?fieldValidation=Strict", several[name])

    peer_key = cluster.call("GET", paths["peersecret"])["data"]
    cluster.helm("serving", "upgrade", "llm", CHART, "--set=gpus=9", values=SEVERAL_NODES)
    assert cluster.call("GET", paths["peersecret"])["data"] == peer_key

    cluster.helm("serving", "uninstall", "llm")
    eventually(lambda: present() == {"data"})


def start_group(cluster, namespace, manifests):
    """As the LeaderWorkerSet controller does: a StatefulSet for each of the two templates."""
    group = manifests["leaderworkerset"]["spec"]["leaderWorkerTemplate"]
    for role in ("leader", "worker"):
        template = group[f"{role}Template"]
        spec = {"selector": {"matchLabels": template["metadata"]["labels"]}, "template": template}
        path = f"/apis/apps/v1/namespaces/{namespace}/statefulsets?fieldValidation=Strict"
        cluster.call("POST", path, {"metadata": {"name": role}, "spec": spec})


@pytest.mark.parametrize("shape", ["group", "replicas"])
@pytest.mark.usefixtures("custom_kinds")
def test_a_drain_evicts_pods_that_serve_nobody_and_spares_the_last_that_serves(cluster, shape):
    namespace = new_namespace(cluster, shape)
    values = MINIMAL | {"podDisruptionBudget": {"enabled": True}}
    values |= {"models": SEVERAL_NODES["models"]} if shape == "group" else {"replicaCount": 2}
    cluster.helm(shape, "install", "llm", CHART, values=values)
    if shape == "group":
        start_group(cluster, shape, render(values))
    names = [pod["metadata"]["name"] for pod in pods_in(cluster, namespace, 2)]
    budget = f"/apis/policy/v1/namespaces/{shape}/poddisruptionbudgets/llm-draftgate"

    def evictions(*ready):
        for name, is_ready in zip(names, ready, strict=True):
            set_ready(cluster, f"{namespace}/pods/{name}", is_ready)
        counted = {"expectedPods": 2, "currentHealthy": sum(ready)}.items()
        eventually(lambda: counted <= cluster.call("GET", budget)["status"].items())
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
        return [
            cluster.api.post(
                f"{namespace}/pods/{name}/eviction?dryRun=All",
                json=eviction | {"metadata": {"name": name}},
            ).status_code
            for name in names
        ]

    assert evictions(True, True) == [201, 201]
    assert evictions(True, False) == [429, 201]
    assert evictions(False, False) == [201, 201]
