import json
from pathlib import Path

import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from draftgate.cli.train import _parser
from draftgate.config.schema import Config

from .dashboard import DASHBOARD
from .tools import ROOT, Failed, run

pytestmark = pytest.mark.deploy

COMPOSE = ("docker-compose", "--file", ROOT / "deploy/compose.yaml", "config", "--format=json")


@pytest.fixture(scope="module")
def services():
    return json.loads(run(*COMPOSE, env={"RENDER_GID": "993"}))["services"]


def mounted(service, target):
    """The file that a container sees at `target`."""
    [source] = [volume["source"] for volume in service["volumes"] if volume["target"] == target]
    return yaml.safe_load(Path(source).read_text())


def test_compose_asks_for_the_gpus_group():
    with pytest.raises(Failed, match="stat -c %g /dev/dri/renderD128"):
        run(*COMPOSE, env={"RENDER_GID": ""})


def test_the_gateway_is_built_here_and_gets_the_gpus_and_a_valid_config(services):
    gateway = services["draftgate"]
    assert "image" not in gateway
    assert Path(gateway["build"]["context"], gateway["build"]["dockerfile"]).is_file()
    assert {device["source"] for device in gateway["devices"]} == {"/dev/kfd", "/dev/dri"}
    assert gateway["group_add"] == ["993"]
    config = Config.model_validate(mounted(gateway, gateway["command"][1]))
    assert gateway["stop_grace_period"] == f"{config.server.shutdown_timeout + 15:.0f}s"


def test_nothing_is_published_beyond_loopback(services):
    assert {port["host_ip"] for s in services.values() for port in s["ports"]} == {"127.0.0.1"}


def test_prometheus_scrapes_the_gateway_and_grafana_reads_prometheus(services):
    gateway, prometheus, grafana = (
        services[name] for name in ("draftgate", "prometheus", "grafana")
    )
    assert "SUCCESS" in run(
        "promtool", "check", "config", ROOT / "deploy/prometheus/prometheus.yaml"
    )
    config = mounted(prometheus, "/etc/prometheus/prometheus.yml")
    [job] = config["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"draftgate:{gateway['ports'][0]['target']}"]}]
    assert mounted(prometheus, f"/etc/prometheus/{config['rule_files'][0]}")["groups"]

    provisioning = "/etc/grafana/provisioning"
    [source] = mounted(grafana, f"{provisioning}/datasources/prometheus.yaml")["datasources"]
    assert source["url"] == f"http://prometheus:{prometheus['ports'][0]['target']}"
    [provider] = mounted(grafana, f"{provisioning}/dashboards/draftgate.yaml")["providers"]
    assert mounted(grafana, f"{provider['options']['path']}/draftgate.json") == DASHBOARD


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return set() if value is None else {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, item in items for leaf in leaves(item, (*path, key))}


def test_grafanas_own_models_know_every_field_of_the_dashboard():
    """They drop what they do not know."""
    register_default_plugins()
    kept = json.loads(JSONEncoder().encode(Dashboard.from_json(DASHBOARD)))
    assert leaves(DASHBOARD) - leaves(kept) == set()


def test_the_learning_file_trains_on_what_its_server_captures_and_publishes_where_it_looks():
    command = [str(word).replace("compose.yaml", "compose.learning.yaml") for word in COMPOSE]
    services = json.loads(run(*command, env={"RENDER_GID": "993"}))["services"]
    server, trainer = services["draftgate"], services["trainer"]
    [model] = Config.model_validate(mounted(server, server["command"][1])).models.values()
    args = _parser().parse_args(trainer["command"][1:])
    assert (str(args.prompts), str(args.publish)) == (
        model.capture.dir,
        model.drafters[model.drafter].updates,
    )
    assert args.every and server["volumes"] == trainer["volumes"]
    assert len({each["environment"]["HIP_VISIBLE_DEVICES"] for each in (server, trainer)}) == 2
