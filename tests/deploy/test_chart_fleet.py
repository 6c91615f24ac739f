"""Several nodes, the job, and what a platform team adds to the pods."""

import pytest
import yaml

from draftgate.config.load import load
from draftgate.config.nodes import nodes_of
from draftgate.drafters.devices import check_devices, default_gpus

from .tools import (
    CHART,
    FLEET,
    MINIMAL,
    SEVERAL_NODES,
    Failed,
    container_of,
    pod_of,
    render,
    render_all,
    templates,
)

pytestmark = pytest.mark.deploy

GROUP = "leaderworkerset.sigs.k8s.io"


def spanning(**engine):
    return {"models": {"big": {"model": "a/big", "engine": {"nnodes": 2, **engine}}}}


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", ())
    )


def loaded(manifests, folder, words):
    (folder / "config.yaml").write_text(manifests["configmap"]["data"]["config.yaml"])
    return load(words, {}, folder / "config.yaml").config


@pytest.mark.parametrize(
    "sizes",
    [
        {"tensor_parallel_size": 16},
        {"tensor_parallel_size": 4, "pipeline_parallel_size": 2},
        {"data_parallel_size": 4, "data_parallel_size_local": 2, "tensor_parallel_size": "2"},
    ],
)
def test_each_pod_of_a_group_gets_its_rank_and_its_share_of_the_gpus(tmp_path, sizes):
    manifests = render(MINIMAL | spanning(**sizes))
    assert "deployment" not in manifests
    assert manifests["leaderworkerset"]["spec"]["leaderWorkerTemplate"]["size"] == 2
    for rank, template in enumerate(templates(manifests)):
        [container] = template["spec"]["containers"]
        given = {"$(LWS_WORKER_INDEX)": str(rank), "$(LWS_LEADER_ADDRESS)": "leader"}
        config = loaded(manifests, tmp_path, [given.get(w, w) for w in container["args"][2:]])
        nodes = nodes_of(config)
        assert (nodes.nnodes, nodes.node_rank, nodes.master_addr) == (2, rank, "leader")
        share = len(default_gpus(config.models["big"]))
        assert container["resources"]["limits"] == {"amd.com/gpu": share}
        assert container["readinessProbe"]["httpGet"]["path"] == ["/ready", "/health"][rank]


@pytest.mark.parametrize(
    ("nodes", "values", "seconds"),
    [
        (2, {}, [1200, 1200]),
        # A follower may wait for its leader, which then waits for another follower.
        (3, {}, [1200, 1800]),
        (3, {"startupSeconds": 50}, [50, 50]),
    ],
)
def test_a_groups_pods_get_time_to_gather_and_then_to_load(nodes, values, seconds):
    model = spanning(nnodes=nodes, pipeline_parallel_size=nodes)["models"]["big"]
    manifests = render(MINIMAL | values | {"models": {"big": model | {"start_timeout": 600}}})
    probes = (each["spec"]["containers"][0]["startupProbe"] for each in templates(manifests))
    assert [probe["periodSeconds"] * probe["failureThreshold"] for probe in probes] == seconds


@pytest.mark.parametrize(("version", "policy"), [("1.26.9", None), ("1.27.1-eks-1", "AlwaysAllow")])
def test_the_budget_has_an_eviction_policy_where_kubernetes_knows_it(version, policy):
    budget = render(SEVERAL_NODES, f"--kube-version={version}")["poddisruptionbudget"]
    assert budget["spec"].get("unhealthyPodEvictionPolicy") == policy


def test_requests_reach_leaders_only_and_keda_scales_groups():
    manifests = render(SEVERAL_NODES)
    leader, follower = (each["metadata"]["labels"] for each in templates(manifests))
    for labels in (
        manifests["service"]["spec"]["selector"],
        manifests["inferencepool"]["spec"]["selector"]["matchLabels"],
    ):
        assert labels.items() <= leader.items()
        assert not labels.items() <= follower.items()
    assert selects(manifests["poddisruptionbudget"]["spec"]["selector"], follower)
    groups = manifests["leaderworkerset"]
    assert groups["metadata"]["name"] != manifests["service"]["metadata"]["name"]
    assert manifests["scaledobject"]["spec"]["scaleTargetRef"] == {
        "apiVersion": groups["apiVersion"],
        "kind": groups["kind"],
        "name": groups["metadata"]["name"],
    }


@pytest.mark.parametrize(("surge", "enabled"), [(1, True), ("10%", True), (1, False)])
def test_vllms_ports_are_open_within_a_group_and_to_nobody_else(surge, enabled):
    policy = SEVERAL_NODES["networkPolicy"] if enabled else {}
    values = {"rollingUpdate": {"maxSurge": surge}, "networkPolicy": policy}
    documents = render_all(SEVERAL_NODES | values)
    manifests = dict(documents)
    policies = [each["spec"] for _, each in documents if each["kind"] == "NetworkPolicy"]
    name = manifests["leaderworkerset"]["metadata"]["name"]
    pods = [
        template["metadata"]["labels"] | {f"{GROUP}/name": name, f"{GROUP}/group-index": str(index)}
        for index in range(4 + 1)
        for template in templates(manifests)
    ]

    def opens_every_port(pod, peer, direction, side):
        applying = [policy for policy in policies if selects(policy["podSelector"], pod)]
        rules = [rule for each in applying for rule in each[direction] if "ports" not in rule]
        peers = (each["podSelector"] for rule in rules for each in rule[side])
        return not applying or any(selects(selector, peer) for selector in peers)

    for pod in pods:
        for peer in [*pods, manifests["completion"]["metadata"]["labels"], {}]:
            same = pod[f"{GROUP}/group-index"] == peer.get(f"{GROUP}/group-index")
            assert opens_every_port(pod, peer, "ingress", "from") == same
            assert not enabled or opens_every_port(pod, peer, "egress", "to") == same
    if not enabled:
        assert manifests["networkpolicy"]["spec"]["ingress"] == [{"ports": [{"port": "http"}]}]
        assert all(each["policyTypes"] == ["Ingress"] for each in policies)


def test_a_groups_pods_share_a_peer_key_that_is_the_charts_or_the_users():
    def sources(manifests):
        variables = (v for t in templates(manifests) for v in t["spec"]["containers"][0]["env"])
        return [v["valueFrom"]["secretKeyRef"] for v in variables if "PEER" in v["name"]]

    made = render(SEVERAL_NODES)
    secret = made["peersecret"]
    assert sources(made) == [{"name": secret["metadata"]["name"], "key": "peer-key"}] * 2
    assert secret["data"]["peer-key"] != render(SEVERAL_NODES)["peersecret"]["data"]["peer-key"]
    own = render(SEVERAL_NODES, "--set=secrets.peerKey.name=mine")
    assert sources(own) == [{"name": "mine", "key": "peer-key"}] * 2 and "peersecret" not in own


SERVICE = "http://llm-draftgate.serving.svc:8000"
KEDA = {"enabled": True, "prometheusAddress": "http://prometheus:9090", "query": "up"}


@pytest.mark.parametrize(
    ("values", "url"),
    [
        ({}, None),
        ({"replicaCount": 2}, SERVICE),
        ({"autoscaling": KEDA}, SERVICE),
        ({"replicaCount": 2, "server": {"failover_url": "off"}}, None),
        ({"server": {"failover_url": "https://other.example"}}, "https://other.example"),
    ],
)
def test_replicas_hand_requests_on_through_the_service_and_get_time_to(tmp_path, values, url):
    manifests = render(MINIMAL | values)
    container = container_of(manifests)
    words = container["args"][container["args"].index("--config") + 2 :]
    assert loaded(manifests, tmp_path, words).server.failover_url == url
    has_key = any(each["name"] == "DRAFTGATE_PEER_KEY" for each in container["env"] or ())
    assert has_key == ("peersecret" in manifests) == bool(url)
    assert pod_of(manifests)["terminationGracePeriodSeconds"] == (350 if url else 50)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"models": spanning(tensor_parallel_size=2)["models"] | {"b": "x/b"}}, "alone in its"),
        (spanning(tensor_parallel_size=3), "2 nodes cannot share 3 GPUs"),
        (spanning(tensor_parallel_size=2, node_rank=1), "the chart gives each pod"),
        (spanning(tensor_parallel_size=2, distributed_executor_backend="ray"), "own executor"),
        (spanning(data_parallel_size=2, data_parallel_rank=0), "Remove data_parallel_rank"),
        (spanning(tensor_parallel_size=16) | {"gpus": 4}, "need 8"),
        (spanning(tensor_parallel_size=2) | {"cache": {"persistent": True}}, "2 pods would share"),
        (spanning(tensor_parallel_size=2, master_port=7999), "apart from the server's 8000"),
        (spanning(nnodes=0), "1 or more"),
        ({"models": {"m": {"model": "m", "engine": {"tensor_parallel": 4}}}}, "write it out"),
        (FLEET | {"volumeMounts": [{"name": "v", "mountPath": "/data"}]}, "both at /data"),
        ({"models": FLEET["models"]}, "capture is /data/traffic, which is on no volume"),
        ({"job": {"enabled": True}}, "the job has no prompts"),
        (FLEET | {"job": {"enabled": True, "out": "/database"}}, "job.out is /database"),
        (FLEET | {"job": {"enabled": True, "model": "qwn"}}, "job.model must be one of: qwen"),
        (FLEET | {"data": {"persistent": True, "accessMode": "ReadWriteOnce"}}, "data.accessMode"),
        ({"inferencePool": {"enabled": True}}, "endpointPicker.name is empty.*llm-d-router"),
        ({"readinessProbe": {"period": 3}}, "'period' not allowed"),
    ],
)
def test_a_mistake_stops_rendering_and_is_named(values, message):
    with pytest.raises(Failed, match=message):
        render(MINIMAL | values)


def test_the_job_reads_what_the_pods_capture_and_writes_where_they_read():
    models = FLEET["models"] | {"other": {"model": "x", "engine": {"tensor_parallel_size": 4}}}
    job = {"enabled": True, "model": "qwen", "args": ["--minutes", 5]}
    manifests = render(MINIMAL | {"models": models, "job": job, "data": {"existingClaim": "nfs"}})
    template = manifests["job"]["spec"]["template"]
    [container] = template["spec"]["containers"]
    assert " ".join(container["args"]) == (
        "train --config /etc/draftgate/config.yaml --only qwen --prompts /data/traffic "
        "--out /data/run-1 --minutes 5"
    )
    assert container["resources"]["limits"] == {"amd.com/gpu": 1}
    for pod in (template["spec"], pod_of(manifests)):
        [name] = [
            m["name"] for m in pod["containers"][0]["volumeMounts"] if m["mountPath"] == "/data"
        ]
        assert {"name": name, "persistentVolumeClaim": {"claimName": "nfs"}} in pod["volumes"]
    selector = manifests["service"]["spec"]["selector"]
    assert not selector.items() <= template["metadata"]["labels"].items()


def test_a_job_restarts_no_server_runs_once_and_never_overwrites_a_drafter_in_use():
    manifests = render(FLEET)
    assert render(FLEET | {"job": {}})["deployment"] == manifests["deployment"]

    def name(values):
        return render(FLEET | values)["job"]["metadata"]["name"]

    assert name({"server": {"max_n": 2}}) == name({}) != name({"job": {"enabled": True}})
    assert name({"models": {"qwen": FLEET["models"]["qwen"] | {"drafter": "mtp"}}}) != name({})
    trained = {"qwen": FLEET["models"]["qwen"] | {"drafter": {"model": "/data/run-1/drafter"}}}
    with pytest.raises(Failed, match="would write over /data/run-1/drafter"):
        name({"models": trained})
    assert name({"models": trained, "job": {"enabled": True, "out": "/data/run-2"}})


def test_what_a_team_adds_reaches_the_pods():
    side, trigger = {"name": "side", "image": "i"}, {"type": "cron", "metadata": {"start": "0"}}
    more = {
        "initContainers": [side],
        "extraContainers": [side],
        "startupProbe": {"periodSeconds": 60},
        "terminationGracePeriodSeconds": 900,
        "commonLabels": {"team": "ml", "app.kubernetes.io/component": "mine"},
        "autoscaling": FLEET["autoscaling"] | {"extraTriggers": [trigger]},
    }
    manifests = render(FLEET | more)
    pod, container = pod_of(manifests), container_of(manifests)
    assert pod["initContainers"] == pod["containers"][1:] == [side]
    assert pod["terminationGracePeriodSeconds"] == 900
    assert set(container["lifecycle"]) == {"postStart", "preStop"}
    assert container["startupProbe"]["failureThreshold"] == 3600 / 60
    assert container["readinessProbe"]["initialDelaySeconds"] == 3
    assert (
        container["ports"][1]["containerPort"] == manifests["service"]["spec"]["ports"][1]["port"]
    )
    assert manifests["networkpolicy"]["spec"]["ingress"][0]["ports"][1]["port"] == 5557
    assert manifests["scaledobject"]["spec"]["triggers"][1:] == [trigger]
    assert manifests.pop("extraobjects")["metadata"] == {"name": "llm"}
    for each in (*manifests.values(), manifests["deployment"]["spec"]["template"]):
        assert each["metadata"]["labels"]["team"] == "ml"
        assert each["metadata"]["labels"]["app.kubernetes.io/component"] != "mine"


def test_an_extra_object_that_is_no_text_is_no_template():
    rule = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"alert": "{{ $labels.pod }}"}}
    assert render(MINIMAL | {"extraObjects": [rule]})["extraobjects"] == rule


@pytest.mark.parametrize(
    ("example", "gpus"), [("several-nodes", 8), ("chat-and-embeddings", 1), ("training-loop", 1)]
)
def test_the_examples_are_valid_configs(tmp_path, example, gpus):
    values = yaml.safe_load((CHART / f"examples/{example}.yaml").read_text())
    manifests = render(values | {"image": MINIMAL["image"]})
    assert check_devices(loaded(manifests, tmp_path, [])) == []
    pod = pod_of(manifests) if "deployment" in manifests else templates(manifests)[1]["spec"]
    limits = values.get("resources", {}).get("limits", {}) | {"amd.com/gpu": gpus}
    assert pod["containers"][0]["resources"]["limits"] == limits


LEARNING = MINIMAL | yaml.safe_load((CHART / "examples/learning.yaml").read_text())


@pytest.mark.parametrize(
    ("drafters", "folder"),
    [
        ({"drafter": {"model": "a/b", "updates": "/data/own"}}, "/data/own"),
        (
            {
                "drafter": "b",
                "drafters": {n: {"model": "a/b", "updates": f"/data/{n}"} for n in "ab"},
            },
            "/data/b",
        ),
        ({"drafter": "ngram"}, "/data/run-1"),
    ],
)
def test_a_scheduled_job_publishes_where_the_drafter_looks(drafters, folder):
    values = LEARNING | {"models": {"qwen": LEARNING["models"]["qwen"] | drafters}}
    job = render(values)["job"]
    assert (job["kind"], job["spec"]["concurrencyPolicy"]) == ("CronJob", "Forbid")
    [container] = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert " ".join(container["args"]).endswith(f"/data/traffic --publish {folder} --minutes 30")


def test_revisions_need_a_volume_and_a_schedule_needs_train():
    lost = {"m": {"model": "a/b", "drafter": {"model": "a/c", "updates": "/tmp/r"}}}
    with pytest.raises(Failed, match="is /tmp/r, which is on no volume"):
        render(MINIMAL | {"models": lost})
    with pytest.raises(Failed, match="schedule repeats `train`"):
        render(LEARNING | {"job": LEARNING["job"] | {"command": "tune"}})
