"""The dashboard's queries, with their variables filled in as Grafana does for "All"."""

import json
from string import Template

from .tools import ROOT

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
VARIABLES = {v["name"]: v for v in DASHBOARD["templating"]["list"] if v["type"] == "query"}


def fill(query, **chosen):
    everything = {name: variable["allValue"] for name, variable in VARIABLES.items()}
    return Template(query).safe_substitute(everything | chosen, __rate_interval="5m", __range="5m")


def queries(**chosen):
    """Each panel's queries, by its title."""
    return {
        panel["title"]: [fill(target["expr"], **chosen) for target in panel["targets"]]
        for panel in DASHBOARD["panels"]
        if panel["type"] != "row"
    }
