"""The real gateway on real vLLM, started as the chart starts it, under traffic and Prometheus."""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import pytest
import yaml
from playwright.sync_api import expect

from draftgate.drafters.revisions.folder import RevisionFolder
from draftgate.drafters.revisions.state import Event
from tests import tiny
from tests.harness import Metrics, environment
from tests.tiny.revisions import publish

from .dashboard import VARIABLES, fill, queries
from .tools import (
    EVERYTHING,
    FLEET,
    ROOT,
    Failed,
    background,
    container_of,
    eventually,
    free_port,
    pod_of,
    render,
    run,
)

pytestmark = pytest.mark.deploy

API_KEY = "the-api-key"
KEY_FILE = f"# Teams\nother-key outsider\n\n{API_KEY} search  # since May\n"
SECRET = {
    "peer-key": "a secret of the replicas",
    "token": "unused",
    "api-key": KEY_FILE,
    "admin-key": "the-admin-key",
}
RULES = yaml.safe_load((ROOT / "deploy/prometheus/rules.yaml").read_text())
RECORDS = [rule["record"] for rule in RULES["groups"][0]["rules"]]


@dataclass
class Pod:
    manifests: dict
    http: httpx.Client
    while_loading: dict

    @property
    def address(self):
        return str(self.http.base_url)


def variables(container):
    env = container["env"]
    return {v["name"]: v.get("value") or SECRET[v["valueFrom"]["secretKeyRef"]["key"]] for v in env}


def with_key_files(manifests, folder):
    """The server's variables, with its Secrets' volume in `folder`."""
    container = container_of(manifests)
    [volume] = [each for each in pod_of(manifests)["volumes"] if "projected" in each]
    [mount] = [m["mountPath"] for m in container["volumeMounts"] if m["name"] == volume["name"]]
    for item in (i for each in volume["projected"]["sources"] for i in each["secret"]["items"]):
        (folder / item["path"]).write_text(SECRET[item["key"]])
    return {k: v.replace(mount, str(folder)) for k, v in variables(container).items()}


def probes(http, container):
    kinds = ("startup", "readiness", "liveness")
    return {k: http.get(container[f"{k}Probe"]["httpGet"]["path"]).status_code for k in kinds}


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    publish(revisions := folder / "revisions", "1")
    with RevisionFolder(revisions).changing() as state:
        state.note(Event(revision="1", result="kept", against="base", old_accepted=1), "1", "1")
        state.serving = "1"
    models = {"tiny": tiny.FIVE["eagle3"].model(updates=str(revisions))}
    server = {"port": free_port(), "log_dir": str(folder)}
    values = {"accelerator": "cpu", "models": models, "server": server}
    mount = {"name": "revisions", "mountPath": str(revisions)}
    values["volumeMounts"] = [*EVERYTHING.get("volumeMounts", []), mount]
    manifests = render(EVERYTHING | values | {"tenants": {"outsider": {"models": []}}})
    container = container_of(manifests)
    for name, text in manifests["configmap"]["data"].items():
        (folder / name).write_text(text)
    [mount] = [m["mountPath"] for m in container["volumeMounts"] if m["name"] == "config"]
    # A folder stands for the volume, and loopback for the pod's network.
    places = {f"{mount}/config.yaml": folder / "config.yaml", "0.0.0.0": "127.0.0.1"}
    assert set(places) <= set(container["args"])
    command = [sys.executable, "-m", "draftgate", "serve"]
    command += [places.get(word, word) for word in container["args"]]
    address = f"http://127.0.0.1:{container['ports'][0]['containerPort']}"
    with (
        background(
            folder / "log", *command, env=environment(**with_key_files(manifests, folder))
        ) as gateway,
        httpx.Client(base_url=address, timeout=120) as http,
    ):
        while_loading = eventually(lambda: probes(http, container), gateway)
        eventually(lambda: probes(http, container)["startup"] == 200, gateway, seconds=600)
        yield Pod(manifests, http, while_loading)


@pytest.fixture(scope="module")
def traffic(pod):
    stop = threading.Event()

    def ask():
        request = {"prompt": "a", "max_tokens": 100, "temperature": 0}
        headers = {"Authorization": f"Bearer {API_KEY}"}
        while not stop.is_set():
            pod.http.post("/v1/completions", json=request, headers=headers).raise_for_status()

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        yield
        stop.set()
    for client in clients:
        client.result()


@pytest.fixture(scope="module")
def prometheus(pod, traffic, tmp_path_factory):
    """Queries a Prometheus with two jobs: Compose's, and the one that the ServiceMonitor makes."""
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    targets = [pod.address.removeprefix("http://")]
    config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
    service = pod.manifests["service"]["metadata"]
    [endpoint] = pod.manifests["servicemonitor"]["spec"]["endpoints"]
    authorization = {"credentials": SECRET[endpoint["authorization"]["credentials"]["key"]]}
    config["scrape_configs"][0]["authorization"] = authorization
    monitored = {
        "job_name": service["name"],
        "metrics_path": endpoint["path"],
        "authorization": authorization,
        "static_configs": [{"targets": targets, "labels": {"namespace": service["namespace"]}}],
    }
    config["scrape_configs"].append(monitored)
    config["rule_files"].append("chart.yaml")
    chart = pod.manifests["prometheusrule"]["spec"]
    for name, content in {"config": config, "rules": RULES, "chart": chart}.items():
        (folder / f"{name}.yaml").write_text(json.dumps(content))
    options = [f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"]
    with (
        background(
            folder / "log", "prometheus", *options, f"--web.listen-address=127.0.0.1:{port}"
        ) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30) as http,
    ):
        eventually(lambda: http.get("/-/ready").is_success, server)

        def query(expression):
            answer = http.get("/api/v1/query", params={"query": expression}).json()
            assert answer["status"] == "success", answer
            return [(s["metric"], float(s["value"][1])) for s in answer["data"]["result"]]

        yield query


def test_only_the_liveness_probe_passes_while_the_model_loads_and_then_all_do(pod):
    assert pod.while_loading == {"startup": 503, "readiness": 503, "liveness": 200}
    assert set(probes(pod.http, container_of(pod.manifests)).values()) == {200}


def test_helm_test_gets_a_completion_with_the_secrets_key_and_fails_without(pod):
    [tester] = pod.manifests["completion"]["spec"]["containers"]
    service, *models = tester["args"]
    assert service == f"http://llm-draftgate:{pod.manifests['service']['spec']['ports'][0]['port']}"
    command = [sys.executable, *tester["command"][1:], pod.address, *models]
    assert run(*command, env=variables(tester)) == f"tiny: {tiny.greedy_text('Hello', 16)!r}\n"
    with pytest.raises(Failed, match="tiny: status 401"):
        run(*command, env={"DRAFTGATE_API_KEY": ""})


@pytest.mark.parametrize("job", ["draftgate", "llm-draftgate"])
@pytest.mark.parametrize("panel", queries())
def test_every_query_of_the_dashboard_returns_data(prometheus, panel, job):
    for query in queries(job=job, model="tiny", drafter="eagle3")[panel]:
        samples = eventually(lambda query=query: prometheus(query), seconds=120)
        assert all(labels["model_name"] == "tiny" and value >= 0 for labels, value in samples)


@pytest.mark.parametrize(
    ("variable", "choices"),
    [
        ("namespace", {"serving", None}),
        ("job", {"draftgate", "llm-draftgate"}),
        ("model", {"tiny"}),
        ("drafter", {"eagle3"}),
    ],
)
def test_the_dashboards_menus_are_filled(prometheus, variable, choices):
    query = fill(VARIABLES[variable]["query"])
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
    eventually(lambda: {labels.get(label) for labels, _ in prometheus(selector)} == choices)


@pytest.mark.parametrize("record", RECORDS)
def test_every_recording_rule_returns_data_for_compose_and_for_the_chart(prometheus, record):
    jobs = {"draftgate", "llm-draftgate"}
    eventually(lambda: {labels["job"] for labels, _ in prometheus(record)} == jobs, seconds=120)


def test_every_series_that_an_alert_reads_exists_and_none_is_raised(prometheus):
    for rule in RULES["groups"][1]["rules"]:
        for selector in re.findall(r"[\w:]+\{.*?\}", rule["expr"].replace('"5.."', '"2.."')):
            eventually(lambda selector=selector: prometheus(selector))
    assert prometheus('ALERTS{alertstate="firing"}') == []


def test_kedas_query_gives_one_number(pod, prometheus):
    [trigger] = pod.manifests["scaledobject"]["spec"]["triggers"]
    [(labels, waiting)] = eventually(lambda: prometheus(trigger["metadata"]["query"]))
    assert labels == {}
    assert 0 <= waiting <= 2


def test_the_pool_points_its_picker_at_the_series_that_it_reads(pod):
    values = {"server": {"port": pod.http.base_url.port}, "inferencePool": FLEET["inferencePool"]}
    [port] = render(EVERYTHING | values)["inferencepool"]["spec"]["targetPorts"]
    metrics = Metrics(httpx.get(f"http://127.0.0.1:{port['number']}/metrics").text)
    # The names are those of the inference extension's model server protocol.
    for name in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"):
        assert len(metrics.values(f"vllm:{name}")) == 1
    [cache] = [s.labels for s in metrics.samples if s.name == "vllm:cache_config_info"]
    assert int(cache["block_size"]) * int(cache["num_gpu_blocks"]) > 0


def test_our_series_pass_promtools_lint(pod, prometheus):
    headers = {"Authorization": f"Bearer {SECRET['admin-key']}"}
    lines = pod.http.get("/metrics", headers=headers).text.splitlines(keepends=True)
    ours = "".join(line for line in lines if re.match(r"(# \w+ )?draftgate_", line))
    assert "draftgate_accepted_tokens_total{" in ours
    assert run("promtool", "check", "metrics", input=ours) == ""


def test_the_status_page_shows_live_figures_and_loads_nothing_else(pod, traffic, page):
    asked, complaints = set(), []
    page.on("request", lambda request: asked.add(request.url.removeprefix(pod.address)))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(pod.address)
    page.get_by_label("API key").fill(API_KEY)
    page.get_by_role("button").click()
    expect(page.locator("h2")).to_have_text("tiny")
    expect(page.locator(".state")).to_have_text("ready")
    expect(page.locator(".value")).to_have_text([re.compile(r"^\d.*")] * 4, timeout=60_000)
    expect(page.locator(".verdict")).to_be_visible()
    expect(page.locator(".rate").first).to_have_text(re.compile(r"\d+%"))
    expect(page.locator(".curve").first).to_have_attribute("d", re.compile("L"), timeout=60_000)
    assert asked == {"/", "/admin/models"}
    assert [text for text in complaints if "401" not in text] == []
