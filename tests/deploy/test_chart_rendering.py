import ast
import importlib.util
import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import draftgate
from draftgate.config.schema import METHODS, Config, Drafter, Model, Server
from draftgate.drafters.devices import assign_devices
from tests.harness import ROOT
from tests.harness.manual import examples

from .tools import CHART, EVERYTHING, MINIMAL, Failed, container_of, pod_of, render, run

pytestmark = pytest.mark.deploy

EXAMPLES = CHART / "examples"
TWO_DRAFTERS = {"eagle": {"model": "a/b"}, "lookup": {"method": "ngram"}}


def with_model(**model):
    return MINIMAL | {"models": {"qwen": {"model": "Qwen/Qwen3-8B", **model}}}


def config_of(manifests):
    return yaml.safe_load(manifests["configmap"]["data"]["config.yaml"])


def limits(values, *arguments):
    return container_of(render(values, *arguments))["resources"].get("limits")


@pytest.mark.parametrize("values", [MINIMAL, EVERYTHING], ids=["minimal", "everything"])
def test_helm_lint_passes(values):
    output = run("helm", "lint", "--strict", CHART, "--values=-", input=json.dumps(values))
    assert "0 chart(s) failed" in output


def test_a_model_and_an_image_are_enough_and_the_rest_is_opt_in():
    manifests = render({}, "--set=image.repository=r.example:5000/d,models.qwen=Qwen/Qwen3-8B")
    assert set(manifests) == {"configmap", "deployment", "service", "completion"}
    assert container_of(manifests)["image"] == f"r.example:5000/d:{draftgate.__version__}"


@pytest.mark.parametrize(
    ("image", "ending"),
    [({"tag": 20261225}, ":20261225"), ({"digest": "sha256:" + "a" * 64}, "@sha256:" + "a" * 64)],
)
def test_a_numeric_tag_or_a_digest_names_the_image(image, ending):
    manifests = render(MINIMAL | {"image": {"repository": "d", **image}})
    assert container_of(manifests)["image"] == f"d{ending}"


def test_models_reach_the_config_file_unchanged():
    models = {
        "org/model: #1": {
            "model": "/models/{{ .Release.Name }}",
            "aliases": ["no", "1.0", "é"],
            "max-restarts": 0,
            "drafter": {"method": "ngram", "num_speculative_tokens": None},
            "engine": {"kv_cache_memory_bytes": 2**36, "chat_template": "a\n  b\n"},
            "env": {"VLLM_ROCM_USE_AITER": "1"},
        },
        "short": "Qwen/Qwen3-8B",
    }
    config = config_of(render(MINIMAL | {"models": models}))
    assert json.dumps(config["models"], sort_keys=True) == json.dumps(models, sort_keys=True)


@pytest.mark.parametrize(
    ("example", "method", "gpus"),
    [("qwen3-8b-dspark.yaml", "dspark", 1), ("gemma-4-assistant.yaml", "gemma4_mtp", 2)],
)
def test_the_examples_are_valid_configs(example, method, gpus):
    manifests = render({"image": MINIMAL["image"]}, f"--values={EXAMPLES / example}")
    [model] = Config.model_validate(config_of(manifests)).models.values()
    assert model.drafters[model.drafter].method == method
    assert container_of(manifests)["resources"]["limits"] == {"amd.com/gpu": gpus}


def test_the_schema_knows_every_setting_of_the_gateway_and_of_vllms_drafters():
    definitions = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    known = {
        name: {key.strip("^$").replace("[-_]", "_") for key in part["patternProperties"]}
        for name, part in definitions.items()
        if "patternProperties" in part
    }
    source = Path(importlib.util.find_spec("vllm").origin).parent / "config/speculative.py"
    classes = {getattr(node, "name", ""): node for node in ast.parse(source.read_text()).body}
    vllm = {n.target.id for n in classes["SpeculativeConfig"].body if isinstance(n, ast.AnnAssign)}
    assert known["server"] == set(Server.model_fields)
    assert known["model"] == set(Model.model_fields)
    assert known["drafter"] >= set(Drafter.model_fields) | vllm


@pytest.mark.parametrize("drafter", [*METHODS, "none", False, "Eagle", "Gemma4-MTP"])
def test_every_drafter_that_the_gateway_can_select_renders(drafter):
    config = config_of(render(with_model(drafter=drafter, drafters=TWO_DRAFTERS)))
    assert config["models"]["qwen"]["drafter"] == drafter
    Config.model_validate(config)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replicas": 2}, "'replicas' not allowed"),
        ({"ingress": {"enable": True}}, "'enable' not allowed"),
        ({"resources": {"limit": {}}}, "'limit' not allowed"),
        ({"server": {"shutdown_timout": 5}}, "'shutdown_timout' not allowed"),
        ({"accelerator": "rocm"}, "'amd', 'nvidia', 'cpu'"),
        ({"shmSize": "16GB"}, "/shmSize"),
        (with_model(draftr="mtp"), "'draftr' not allowed"),
        (with_model(drafter={"method": "mtp", "num_spec_tokens": 3}), "'num_spec_tokens' not"),
        (with_model(drafters={"a": {"methd": "mtp"}}), "'methd' not allowed"),
        (with_model(drafter="egle", drafters=TWO_DRAFTERS), "no drafter is named 'egle'"),
        (with_model(drafters=TWO_DRAFTERS), "Set its `drafter` to one of: eagle, lookup"),
        ({"models": {"qwen": {"drafter": "mtp"}}}, "missing property 'model'"),
        ({"models": {}}, "models is empty"),
        ({"image": {}}, "No image is published"),
        ({"image": {"repository": "r.example/d:1"}}, "Move that to image.tag"),
        ({"server": {"host": "127.0.0.1"}}, "could not reach"),
        ({"server": {"ssl_cert_reqs": 2}}, "probes have no client certificate"),
        ({"cache": {"persistent": True}, "replicaCount": 2}, "ReadWriteMany"),
        ({"cache": {"persistent": True, "hostPath": "/m"}}, "only one of"),
        ({"prometheusRule": {"enabled": True}}, "serviceMonitor.enabled"),
        ({"autoscaling": {"enabled": True}}, "prometheusAddress is empty"),
        (with_model(engine={"tensor-parallel-size": 4}) | {"gpus": 2}, "2 amd.com/gpu, .* need 4"),
        (with_model(devices=[1]) | {"resources": {"limits": {"amd.com/gpu": "1"}}}, "need 2"),
        ({"models": {"a": "x/a", "b": "x/b"}, "gpus": 1}, "need 2"),
        ({"version": 2}, "/version"),
        ({"tenants": {"a": {"max_request": 1}}}, "'max_request' not allowed"),
        ({"tenants": {"a": {"max_requests": 0}}}, "max_requests"),
        ({"tenants": {"a": {"models": ["qwn"]}}}, "no model is named 'qwn'"),
        ({"tenants": {"a": {}, "A": {}}}, "there twice"),
        ({"tenants": {"a b": {}}}, "'a b'"),
        (with_model(capture={"dir": "/data/t", "max_age": "1month"}), "max_age"),
        ({"image": {"repository": "/draftgate"}}, "starts with a slash"),
        (with_model(drafter={"num_speculative_tokens": 3}), "no `model` and no `method`"),
        (with_model(engine={"api-key": "k"}), "engine.api_key is not an engine's"),
    ],
)
def test_a_mistake_stops_rendering_and_is_named(values, message):
    with pytest.raises(Failed, match=message):
        render(MINIMAL | values)


def test_one_switch_chooses_the_accelerator():
    assert limits(MINIMAL) == {"amd.com/gpu": 1}
    assert limits(MINIMAL | {"accelerator": "nvidia", "gpus": 2}) == {"nvidia.com/gpu": 2}
    assert limits(MINIMAL | {"accelerator": "cpu"}) is None


def test_device_groups_are_joined_only_on_amd_and_the_users_own_always():
    values = MINIMAL | {"deviceGroups": [44], "podSecurityContext": {"supplementalGroups": [7]}}
    assert pod_of(render(values))["securityContext"]["supplementalGroups"] == [44, 7]
    on_cpu = pod_of(render(values | {"accelerator": "cpu"}))
    assert on_cpu["securityContext"]["supplementalGroups"] == [7]


SIZE = st.integers(1, 3) | st.just("2")
ENGINES = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys(
        ["tensor_parallel_size", "pipeline-parallel-size", "data_parallel_size"], SIZE
    ),
)
GPUS = st.lists(st.integers(0, 11), min_size=1, max_size=3, unique=True)
DRAFTERS = st.fixed_dictionaries({"method": st.just("ngram"), "engine": ENGINES})
MODELS = st.fixed_dictionaries(
    {"model": st.just("m"), "engine": ENGINES},
    optional={"drafter": DRAFTERS, "drafters": st.fixed_dictionaries({"other": DRAFTERS})},
) | st.fixed_dictionaries(
    {"model": st.just("m"), "devices": GPUS | GPUS.map(lambda gpus: ", ".join(map(str, gpus)))}
)


@settings(max_examples=60)
@given(st.lists(MODELS, min_size=2, max_size=4))
def test_a_pod_asks_for_exactly_the_gpus_that_the_gateway_will_assign(listed):
    models = {f"m{index}": model for index, model in enumerate(listed)}
    assigned = assign_devices(Config.model_validate({"models": models}), {})
    highest = max(gpu for gpus in assigned.values() for gpu in gpus)
    assert limits(MINIMAL | {"models": models}) == {"amd.com/gpu": highest + 1}


def test_gpus_chosen_in_a_models_environment_count():
    assert limits(with_model(env={"HIP_VISIBLE_DEVICES": "2,3"})) == {"amd.com/gpu": 4}


@pytest.mark.parametrize("server", [{}, {"shutdown-timeout": 600.5}, {"shutdown_timeout": 0}])
def test_the_grace_period_covers_the_pause_the_drain_and_the_engines_stop(server):
    manifests = render(MINIMAL | {"server": server})
    _, pause = container_of(manifests)["lifecycle"]["preStop"]["exec"]["command"]
    needed = int(pause) + Server.model_validate(server).shutdown_timeout + 10
    assert needed < pod_of(manifests)["terminationGracePeriodSeconds"] < needed + 10


@pytest.mark.parametrize("model", [{}, {"start_timeout": 7201}])
def test_neither_the_startup_probe_nor_the_rollout_gives_up_before_the_gateway(model):
    manifests = render(with_model(**model))
    probe = container_of(manifests)["startupProbe"]
    allowed = Model.model_validate({"model": "m", **model}).start_timeout
    assert probe["periodSeconds"] * probe["failureThreshold"] >= allowed
    assert manifests["deployment"]["spec"]["progressDeadlineSeconds"] > allowed


def test_the_servers_port_and_tls_reach_the_probes_the_scrape_and_the_ingress():
    manifests = render(EVERYTHING | {"server": {"port": 8443, "ssl_certfile": "/tls/tls.crt"}})
    container = container_of(manifests)
    assert container["ports"] == [{"name": "http", "containerPort": 8443}]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["scheme"] == "HTTPS"
    assert manifests["servicemonitor"]["spec"]["endpoints"][0]["scheme"] == "https"
    assert "HTTPS" in manifests["ingress"]["metadata"]["annotations"].values()


def test_the_ingress_streams_and_takes_the_gateways_largest_body():
    annotations = render(EVERYTHING)["ingress"]["metadata"]["annotations"]
    nginx = {key.split("/")[1]: value for key, value in annotations.items()}
    assert nginx["proxy-buffering"] == "off"
    # A held request may wait for a whole start.
    assert int(nginx["proxy-read-timeout"]) >= Model(model="m").start_timeout
    assert int(nginx["proxy-body-size"]) == Server().max_body_bytes


def test_service_links_are_off():
    assert pod_of(render(MINIMAL))["enableServiceLinks"] is False


@pytest.mark.parametrize(
    "exposure",
    [
        {"ingress": {"enabled": True}},
        {"service": {"type": "NodePort"}},
        {"service": {"type": "LoadBalancer"}},
    ],
)
def test_a_server_with_no_key_is_exposed_only_on_request(exposure):
    for keyless in ({}, {"env": [{"name": "DRAFTGATE_API_KEY", "value": ""}]}):
        with pytest.raises(Failed, match=r"has no API key.*allowAnonymous"):
            render(MINIMAL | exposure | keyless)
    for remedy in (
        {"allowAnonymous": True},
        {"secrets": {"apiKey": {"name": "keys"}}},
        {"env": [{"name": "VLLM_API_KEY", "value": "k"}]},
    ):
        assert "service" in render(MINIMAL | exposure | remedy)


def test_tenants_and_the_words_for_off_reach_the_gateway():
    tenants = {"search": {"models": ["qwen"], "max-requests": 4, "capture": False}}
    off = {"tenants": tenants, "server": {"uds": "off", "ssl_certfile": False}}
    for word in ("off", "None", False):
        manifests = render(with_model(capture=word, drafter=word) | off)
        config = Config.model_validate(config_of(manifests))
        assert (config.tenants["search"].max_requests, config.models["qwen"].capture) == (4, None)
        assert container_of(manifests)["livenessProbe"]["httpGet"]["scheme"] == "HTTP"


def test_selectors_match_the_server_and_not_the_test_pod():
    manifests = render(EVERYTHING)
    server = manifests["deployment"]["spec"]["template"]["metadata"]["labels"].items()
    tester = manifests["completion"]["metadata"]["labels"].items()
    policy = manifests["networkpolicy"]["spec"]
    for selector in (
        manifests["service"]["spec"]["selector"],
        manifests["poddisruptionbudget"]["spec"]["selector"]["matchLabels"],
        policy["podSelector"]["matchLabels"],
    ):
        assert selector.items() <= server
        assert not selector.items() <= tester
    assert policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"].items() <= tester
    monitored = manifests["servicemonitor"]["spec"]["selector"]["matchLabels"]
    assert monitored.items() <= manifests["service"]["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("api", "name"),
    [
        ("prometheus_operator.v1", "ServiceMonitor"),
        ("prometheus_operator.v1", "PrometheusRule"),
        ("keda.v1alpha1", "ScaledObject"),
    ],
)
def test_every_field_of_a_custom_resource_is_in_its_projects_definition(api, name):
    """cloudcoil generates these classes from each project's CustomResourceDefinitions."""
    kind = getattr(importlib.import_module(f"cloudcoil.models.{api}"), name)
    manifest = render(EVERYTHING)[name.lower()]
    parsed = kind.model_validate(manifest, extra="forbid", strict=True, by_name=False)
    assert parsed.model_dump(by_alias=True, exclude_unset=True) == manifest
    with pytest.raises(ValueError, match=r"spec\.typo"):
        kind.model_validate(manifest | {"spec": manifest["spec"] | {"typo": 1}}, extra="forbid")


def test_keda_owns_the_replica_count():
    manifests = render(EVERYTHING)
    assert "replicas" not in manifests["deployment"]["spec"]
    scaled = manifests["scaledobject"]["spec"]
    assert scaled["scaleTargetRef"]["name"] == manifests["deployment"]["metadata"]["name"]
    # The definition leaves these open. The names are from keda.sh/docs/scalers/prometheus.
    documented = {"serverAddress", "query", "threshold", "ignoreNullValues"}
    assert set(scaled["triggers"][0]["metadata"]) == documented


def test_a_releases_rules_read_only_its_own_series():
    groups = render(EVERYTHING)["prometheusrule"]["spec"]["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        matchers = re.findall(r"\b(?:[\w:]*draftgate_[\w:]+|up)(\{.*?\})?", rule["expr"])
        assert matchers
        assert all(m.startswith('{namespace="serving", job="llm-draftgate"') for m in matchers)


def test_the_packaged_chart_ships_the_dashboard_that_compose_mounts(tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    [package] = tmp_path.iterdir()
    only = "--show-only=templates/dashboard.yaml"
    output = run("helm", "template", package, only, "--values=-", input=json.dumps(EVERYTHING))
    mounted = CHART.parents[1] / "deploy/grafana/dashboard.json"
    shipped = yaml.safe_load(output)["data"]["draftgate.json"]
    assert json.loads(shipped) == json.loads(mounted.read_text())


def test_the_manuals_values_render_and_its_lines_set_values_that_exist():
    page = ROOT / "docs/kubernetes.md"
    [values] = map(yaml.safe_load, examples(page, "yaml"))
    assert {"deployment", "servicemonitor", "pvc"} <= render(MINIMAL | values).keys()
    loop = yaml.safe_load((EXAMPLES / "training-loop.yaml").read_text())
    settings = re.findall(r"--set ([\w.]+=\w+)", page.read_text())
    assert "job" in render(MINIMAL | loop, *(f"--set={each}" for each in settings))
