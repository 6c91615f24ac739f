import pytest

from .cluster import control_plane
from .tools import CHART, FLEET, MINIMAL, SEVERAL_NODES, eventually, render, templates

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


def add_node(cluster, name, gpus):
    """Tainted with the name of its GPUs."""
    room = {"cpu": "8", "memory": "64Gi", "pods": "10"} | gpus
    node = {
        "metadata": {"name": name, "labels": {"pool": name}},
        "spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in gpus]},
        "status": {"capacity": room, "allocatable": room},
    }
    cluster.call("POST", "/api/v1/nodes", node)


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
    add_node(cluster, "mi300x", {"amd.com/gpu": "1"})
    values = MINIMAL | {"nodeSelector": {"pool": "mi300x"}}
    pods = f"{new_namespace(cluster, 'rollout')}/pods"

    def placed(leaving=False):
        return [
            pod["metadata"]["name"]
            for pod in cluster.call("GET", pods)["items"]
            if pod["spec"].get("nodeName") and ("deletionTimestamp" in pod["metadata"]) == leaving
        ]

    def deployment():
        return cluster.call("GET", "/apis/apps/v1/namespaces/rollout/deployments/llm-draftgate")

    cluster.helm("rollout", "install", "llm", CHART, values=values)
    [old] = eventually(placed)
    set_ready(cluster, f"{pods}/{old}", True)
    eventually(lambda: deployment()["status"].get("availableReplicas"))

    template = deployment()["spec"]["template"]
    cluster.helm("rollout", "upgrade", "llm", CHART, "--set=service.port=80", values=values)
    assert deployment()["spec"]["template"] == template

    change = "--set=models.qwen.drafter=ngram"
    cluster.helm("rollout", "upgrade", "llm", CHART, change, values=values)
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
    for role, template in zip(("leader", "worker"), templates(manifests), strict=True):
        spec = {"selector": {"matchLabels": template["metadata"]["labels"]}, "template": template}
        path = f"/apis/apps/v1/namespaces/{namespace}/statefulsets?fieldValidation=Strict"
        cluster.call("POST", path, {"metadata": {"name": role}, "spec": spec})


@pytest.mark.parametrize("shape", ["group", "replicas"])
@pytest.mark.usefixtures("custom_kinds")
def test_a_drain_evicts_pods_that_serve_nobody_and_spares_the_last_that_serves(cluster, shape):
    namespace = new_namespace(cluster, shape)
    # No scheduler has this name, so the pods take no other test's GPU.
    values = MINIMAL | {"podDisruptionBudget": {"enabled": True}, "schedulerName": "absent"}
    values |= {"models": SEVERAL_NODES["models"]} if shape == "group" else {"replicaCount": 2}
    cluster.helm(shape, "install", "llm", CHART, values=values)
    if shape == "group":
        start_group(cluster, shape, render(values))
    pods = pods_in(cluster, namespace, 2)
    assert [pod["spec"]["schedulerName"] for pod in pods] == ["absent"] * 2
    names = [pod["metadata"]["name"] for pod in pods]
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


def nodes_taken(cluster, namespace):
    pods = cluster.call("GET", f"{namespace}/pods")["items"]
    return [node for pod in pods if (node := pod["spec"].get("nodeName"))]


def test_a_pod_is_placed_on_a_node_that_has_only_partitioned_gpus(cluster):
    add_node(cluster, "parts", {"amd.com/qpx_nps1": "4"})
    namespace = new_namespace(cluster, "parts")
    values = MINIMAL | {"resources": {"limits": {"amd.com/qpx_nps1": 1}}}
    cluster.helm("parts", "install", "llm", CHART, values=values)
    assert eventually(lambda: nodes_taken(cluster, namespace)) == ["parts"]


def test_each_replica_gets_gpus_of_its_own_by_a_claim(cluster):
    add_node(cluster, "claimed", {})
    api, namespace = "/apis/resource.k8s.io/v1", new_namespace(cluster, "claims")
    cluster.call("POST", f"{api}/deviceclasses", {"metadata": {"name": "gpu"}, "spec": {}})
    offer = {
        "driver": "gpu.example.com",
        "nodeName": "claimed",
        "pool": {"name": "claimed", "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": f"gpu-{index}"} for index in range(2)],
    }
    cluster.call("POST", f"{api}/resourceslices", {"metadata": {"name": "gpus"}, "spec": offer})
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu"}}
    template = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "one-gpu"},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }
    claim = {"name": "gpus", "resourceClaimTemplateName": "one-gpu"}
    values = MINIMAL | {"resourceClaims": [claim], "extraObjects": [template], "replicaCount": 2}
    notes = cluster.helm("claims", "install", "llm", CHART, values=values)
    assert "must bring each pod at least 1" in notes
    eventually(lambda: nodes_taken(cluster, namespace) == ["claimed"] * 2)
    claims = cluster.call("GET", f"{api}/namespaces/claims/resourceclaims")["items"]
    given = [each["status"]["allocation"]["devices"]["results"][0]["device"] for each in claims]
    assert sorted(given) == ["gpu-0", "gpu-1"]

    named = {"resourceClaims": [{"name": "gpus", "resourceClaimName": "mine"}]}
    cluster.helm("claims", "upgrade", "llm", CHART, values=MINIMAL | named)
    deployment = cluster.call("GET", "/apis/apps/v1/namespaces/claims/deployments/llm-draftgate")
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}


def test_pods_on_the_nodes_network_take_a_node_each_and_the_service_its_port(cluster):
    add_node(cluster, "hosts", {"amd.com/gpu": "8"})
    namespace = new_namespace(cluster, "hosts", "privileged")
    own = MINIMAL | {
        "hostNetwork": True,
        "hostIPC": True,
        "allowAnonymous": True,
        "nodeSelector": {"pool": "hosts"},
        "service": {"type": "NodePort", "nodePort": 30123},
    }
    cluster.helm("hosts", "install", "llm", CHART, values=own | {"replicaCount": 2})
    eventually(lambda: "didn't have free ports" in str(pods_in(cluster, namespace, 2)))
    assert eventually(lambda: nodes_taken(cluster, namespace)) == ["hosts"]
    [port] = cluster.call("GET", f"{namespace}/services/llm-draftgate")["spec"]["ports"]
    assert port["nodePort"] == 30123

    job = render(own | {key: FLEET[key] for key in ("models", "data", "job")})["job"]
    group = own | {"models": SEVERAL_NODES["models"], "networkPolicy": {"betweenNodes": False}}
    for template in (job["spec"]["template"], *templates(render(group))):
        pod = template | {"metadata": {"name": "pod"}}
        made = cluster.call("POST", f"{namespace}/pods?dryRun=All&fieldValidation=Strict", pod)
        assert made["spec"]["hostIPC"] and made["spec"]["hostNetwork"]
