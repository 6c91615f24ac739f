"""How the pods get their GPUs, and what they share with their node."""

import pytest

from .tools import MINIMAL, Failed, container_of, pod_of, render, templates

pytestmark = pytest.mark.deploy

PART = "amd.com/dpx_nps2"
TWO_GPUS = {"m": {"model": "a/m", "engine": {"tensor_parallel_size": 2}}}
WITH_JOB = {
    "models": TWO_GPUS,
    "data": {"existingClaim": "nfs"},
    "job": {"enabled": True, "prompts": "/data/p"},
}
GROUP = {
    "models": {"m": {"model": "a/m", "engine": {"nnodes": 2, "tensor_parallel_size": 4}}},
    "networkPolicy": {"betweenNodes": False},
}
BY_TEMPLATE = {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "two"}]}
BY_NAME = {"resourceClaims": [{"name": "gpus", "resourceClaimName": "mine"}]}
HOST_NETWORK = {"hostNetwork": True, "allowAnonymous": True}


def limits(**counts):
    return {"resources": {"limits": counts}}


def with_job(**job):
    return WITH_JOB | {"job": WITH_JOB["job"] | job}


def job_of(manifests):
    return manifests["job"]["spec"]["template"]["spec"]


def engine_pods(values):
    """A server's, a job's, a leader's and a follower's. Each needs two GPUs."""
    single, several = render(MINIMAL | WITH_JOB | values), render(MINIMAL | GROUP | values)
    return [pod_of(single), job_of(single), *(each["spec"] for each in templates(several))]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"gpuResource": PART}, {PART: 2}),
        ({"gpuResource": "example.com/slice"}, {"example.com/slice": 2}),
        ({"gpuResource": PART} | limits(**{PART: 3}), {PART: 3}),
        (limits(**{PART: 2}), {PART: 2}),
        ({"resources": {"requests": {PART: "4"}}}, {PART: 4}),
        (limits(**{"amd.com/gpu": 0, PART: 2}), {"amd.com/gpu": 0, PART: 2}),
        (limits(**{"amd.com/nic": 1}), {"amd.com/nic": 1, "amd.com/gpu": 2}),
        (
            {"accelerator": "nvidia"} | limits(**{"nvidia.com/mig-3g.40gb": 2}),
            {"nvidia.com/mig-3g.40gb": 2},
        ),
    ],
)
def test_every_pod_asks_for_the_named_gpu_and_no_other(values, expected):
    for pod in engine_pods(values):
        assert pod["containers"][0]["resources"]["limits"] == expected
        assert [each["key"] for each in pod["tolerations"]] == [list(expected)[-1]]


@pytest.mark.parametrize(
    ("own", "expected"),
    [({"cpu": 4}, {"cpu": 4, PART: 2}), ({"amd.com/gpu": 2}, {"amd.com/gpu": 2})],
)
def test_the_job_takes_the_servers_kind_of_gpu_unless_it_names_its_own(own, expected):
    job = job_of(render(MINIMAL | with_job(**limits(**own)) | limits(**{PART: 8})))
    assert job["containers"][0]["resources"]["limits"] == expected
    assert [each["key"] for each in job["tolerations"]] == [list(expected)[-1]]


@pytest.mark.parametrize(
    ("values", "beside"),
    [
        ({}, {}),
        ({"gpus": 2}, {}),
        ({"accelerator": "cpu"}, {}),
        ({"gpuResource": PART}, {"limits": {PART: 2}}),
    ],
)
def test_claims_reach_the_container_and_bring_the_gpus_unless_a_resource_is_named(values, beside):
    for pod in engine_pods(BY_TEMPLATE | values):
        assert pod["resourceClaims"] == BY_TEMPLATE["resourceClaims"]
        assert pod["containers"][0]["resources"] == {"claims": [{"name": "gpus"}]} | beside


def test_a_container_may_pick_among_the_claims_and_pods_may_share_one_that_brings_no_gpu():
    claims = [*BY_TEMPLATE["resourceClaims"], {"name": "fabric", "resourceClaimName": "shared"}]
    picked = {"claims": [{"name": "gpus", "request": "large"}]}
    manifests = render(MINIMAL | {"resourceClaims": claims, "resources": picked, "replicaCount": 2})
    assert container_of(manifests)["resources"] == picked
    assert manifests["deployment"]["spec"]["strategy"]["type"] == "RollingUpdate"


def test_on_a_claim_of_its_own_the_old_pod_is_gone_before_the_new_one_loads():
    assert render(MINIMAL | BY_NAME)["deployment"]["spec"]["strategy"] == {"type": "Recreate"}


def test_claims_need_a_kubernetes_that_reads_them():
    assert render(MINIMAL | BY_NAME, "--kube-version=1.31.0-gke.1")
    with pytest.raises(Failed, match="cannot read resourceClaims"):
        render(MINIMAL | BY_NAME, "--kube-version=1.30.9")


def test_with_the_nodes_ipc_nothing_hides_its_shared_memory():
    for pod in engine_pods({"hostIPC": True}):
        assert pod["hostIPC"] is True and "dnsPolicy" not in pod
        mounts = pod["containers"][0]["volumeMounts"]
        assert "/dev/shm" not in [each["mountPath"] for each in mounts]
        assert {each["name"] for each in mounts} == {each["name"] for each in pod["volumes"]}


def test_on_the_nodes_network_pods_keep_the_clusters_dns_and_declare_their_ports():
    pods = engine_pods(HOST_NETWORK | {"schedulerName": "gang"})
    for pod in pods:
        assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
        assert pod["schedulerName"] == "gang"
    ports = [[p["containerPort"] for p in pod["containers"][0].get("ports", ())] for pod in pods]
    assert ports == [[8000], [], [8000, 29501, 29502], [8000]]


def test_the_test_pod_takes_nothing_of_the_node():
    tester = render(MINIMAL | HOST_NETWORK | BY_TEMPLATE | {"hostIPC": True})["completion"]
    assert not {"hostNetwork", "hostIPC", "resourceClaims"} & set(tester["spec"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gpuResource": "gpu"}, "/gpuResource"),
        ({"gpuResource": PART, "accelerator": "cpu"}, "accelerator is cpu"),
        ({"gpuResource": "nvidia.com/gpu"}, "accelerator is amd. Set it to nvidia"),
        ({"gpuResource": PART} | limits(**{"amd.com/gpu": 1}), f"{PART} and amd.com/gpu, but"),
        ({"gpuResource": PART} | with_job(**limits(**{"amd.com/gpu": 2})), "one kind of GPU"),
        (limits(**{PART: 1, "amd.com/spx_nps1": 1}), "one kind of GPU"),
        ({"models": TWO_GPUS} | limits(**{PART: 1}), f"1 {PART}, but the models need 2"),
        (BY_TEMPLATE | {"models": TWO_GPUS, "gpus": 1}, "claims bring 1, but the models need 2"),
        (BY_TEMPLATE | with_job(**limits(**{PART: 2})), "would get GPUs twice"),
        (BY_TEMPLATE | {"resources": {"claims": [{"name": "gpu"}]}}, "names 'gpu', which"),
        (BY_NAME | {"replicaCount": 3}, "3 pods would load onto the same GPUs"),
        (BY_NAME | GROUP, "2 pods would load onto the same GPUs"),
        (BY_NAME | WITH_JOB, "2 pods would load onto the same GPUs"),
        ({"resourceClaims": [{"name": "gpus"}]}, "'gpus' needs one source"),
        ({"resourceClaims": BY_NAME["resourceClaims"] * 2}, "'gpus' twice"),
        ({"resourceClaims": [{"name": "gpus", "source": {}}]}, "'source' not allowed"),
        ({"service": {"nodePort": 30080}}, "Set service.type to NodePort"),
        ({"hostNetwork": True}, "hostNetwork would let anyone use this server"),
        (HOST_NETWORK | {"server": {"port": 80}}, "Use 1024 or above"),
        (HOST_NETWORK | {"networkPolicy": {"enabled": True}}, "would protect nothing"),
        (HOST_NETWORK | {"models": GROUP["models"]}, "set networkPolicy.betweenNodes to false"),
        (
            HOST_NETWORK
            | {"server": {"port": 30080}, "service": {"type": "NodePort", "nodePort": 30080}},
            "both take port 30080",
        ),
    ],
)
def test_what_cannot_work_stops_rendering_and_is_named(values, message):
    with pytest.raises(Failed, match=message):
        render(MINIMAL | values)
