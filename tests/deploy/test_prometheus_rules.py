"""The rules and the dashboard's arithmetic, under `promtool test rules`. A sample a minute."""

import pytest
import yaml

from .dashboard import DASHBOARD, queries
from .tools import ROOT, run

pytestmark = pytest.mark.deploy

RULES = ROOT / "deploy/prometheus/rules.yaml"
GROUPS = yaml.safe_load(RULES.read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"] if "alert" in rule}

MODEL = {"job": "draftgate", "model_name": "qwen"}
POD = MODEL | {"instance": "a"}
EAGLE = {"drafter": "eagle", "method": "eagle3"}
LOOKUP = {"drafter": "lookup", "method": "ngram"}


def series(name, labels):
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def counter(name, per_minute, **labels):
    """Rises by each of `per_minute` in turn."""
    totals = [sum(per_minute[:minute]) for minute in range(len(per_minute) + 1)]
    return gauge(f"{name}_total", " ".join(map(str, totals)), **labels)


def gauge(name, values, **labels):
    return {"series": series(f"draftgate_{name}", POD | labels), "values": values}


def first_position(accepted, drafts=100, drafter=EAGLE, source="drafter"):
    drafted = [drafts] * len(accepted)
    return [
        counter("source_drafts", drafted, source=source, **drafter),
        counter("position_draft_tokens", drafted, position=0, **drafter),
        counter("position_accepted_tokens", accepted, position=0, **drafter),
    ]


def steps(allowed, count=100, drafter=EAGLE):
    return [
        counter("decode_steps", [count] * len(allowed), **drafter),
        counter("allowed_draft_tokens", allowed, **drafter),
    ]


def restarts(**reasons):
    return [gauge("engine_restarts_total", v, reason=reason) for reason, v in reasons.items()]


def requests(failed, status=502):
    return [
        counter("requests", [100 - count for count in failed], status=200),
        counter("requests", failed, status=status),
    ]


def scrape(values):
    return [{"series": 'up{job="draftgate",instance="a"}', "values": values}]


def reloads(values):
    name = 'draftgate_last_reload_successful{job="draftgate",instance="a"}'
    return {"series": name, "values": values}


HEALTHY = scrape("1x200")

# Each case: the series, the minute, and the alert's labels and summary.
FIRING = {
    "AcceptanceCollapsed: never accepted": (
        first_position([1] * 20),
        20,
        MODEL | EAGLE | {"position": "0"},
        "qwen accepts only 1% of the first tokens that eagle drafts.",
    ),
    "AcceptanceCollapsed: fell from 90% to 30%": (
        first_position([90] * 100 + [30] * 20, drafter=LOOKUP),
        120,
        MODEL | LOOKUP | {"position": "0"},
        "qwen accepts only 30% of the first tokens that lookup drafts.",
    ),
    "DrafterNotPaying: only probes draft": (
        steps([30] * 70),
        70,
        MODEL | EAGLE,
        "qwen has kept the proposal length of eagle near 0 for an hour.",
    ),
    "EngineDown: after serving": (
        [gauge("engine_up", "1x4 0x20"), *HEALTHY],
        16,
        POD,
        "qwen is not being served on a.",
    ),
    "EngineDown: still, hours later": (
        [gauge("engine_up", "1x4 0x200"), *HEALTHY],
        200,
        POD,
        "qwen is not being served on a.",
    ),
    "EngineDown: a gateway that keeps exiting": (
        [gauge("engine_up", "1x4 " + "0x2 stale _x2 " * 6), *HEALTHY],
        30,
        POD,
        "qwen is not being served on a.",
    ),
    "EngineDown: never loaded": (
        [gauge("engine_up", "0x70"), *HEALTHY],
        61,
        POD,
        "qwen is not being served on a.",
    ),
    "EngineRestarting: a crash and a stall": (
        restarts(crash="0x35 1x10", stall="0x38 1x10", swap="0x50"),
        41,
        POD,
        "The engine of qwen on a crashed or stalled 2 times in 30 minutes.",
    ),
    "RequestsFailing: a fifth": (
        requests([20] * 20),
        20,
        MODEL,
        "20% of the requests to qwen fail.",
    ),
    "DrafterFallback: dropped": (
        [gauge("drafter_fallback", "0x4 1x5")],
        7,
        POD,
        "qwen on a dropped its drafter and serves without one.",
    ),
    "ReloadFailed: and was not mended": (
        [reloads("1x4 0x10")],
        11,
        {"job": "draftgate", "instance": "a"},
        "a could not apply its changed config.",
    ),
    "RevisionsFailing: the third load": (
        [gauge("revision_failing_loads", "1x4 2x4 3x10")],
        17,
        POD,
        "qwen on a keeps failing to load new revisions of its head.",
    ),
    "GatewayDown: refuses": (
        scrape("1x4 0x10"),
        11,
        {"job": "draftgate", "instance": "a"},
        "Prometheus cannot scrape a.",
    ),
    "GatewayDown: no target": ([], 6, {"job": "draftgate"}, "Prometheus cannot scrape draftgate."),
}
QUIET = {
    "good acceptance": (first_position([70] * 30), 30),
    "rejected copies beside a resting head": (first_position([5] * 30, source="lookup"), 30),
    "a few rejected drafts": (first_position([0] * 30, drafts=2), 30),
    "a lookup that was always poor": (first_position([10] * 30, drafter=LOOKUP), 30),
    "length 0 in a short peak": (steps([300] * 40 + [0] * 30), 70),
    "a steady length of 1": (steps([100] * 70), 70),
    "no traffic": (steps([0] * 70, count=0), 70),
    "no drafter": (steps([0] * 70, drafter={"drafter": "none", "method": "none"}), 70),
    "a long first load": ([gauge("engine_up", "0x45")], 45),
    "a swap": ([gauge("engine_up", "1x60 0x10")], 67),
    "swaps and one crash": (restarts(crash="0x35 1x10", swap="0+1x45"), 41),
    "the streams of one crash": (requests([0] * 10 + [90] + [0] * 10), 14),
    "bad requests": (requests([50] * 20, status=400), 20),
    "a reload that was mended at once": ([reloads("1x4 0x2 1x5")], 11),
    "a fallback that was cured": ([gauge("drafter_fallback", "1x5 0x5")], 8),
}


def promtool_test(folder, inputs, **checks):
    case = {"interval": "1m", "input_series": inputs, **checks}
    order = [group["name"] for group in GROUPS]
    suite = {"rule_files": [str(RULES)], "group_eval_order": order, "tests": [case]}
    (folder / "suite.yaml").write_text(yaml.safe_dump(suite))
    return run("promtool", "test", "rules", folder / "suite.yaml")


def test_the_rules_pass_promtools_lint():
    assert "SUCCESS" in run("promtool", "check", "rules", "--lint-fatal", RULES)


def test_every_alert_has_a_firing_case_and_is_in_the_docs():
    assert {f"Draftgate{case.split(':')[0]}" for case in FIRING} == set(ALERTS)
    docs = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in ALERTS if name not in docs] == []


@pytest.mark.parametrize("case", FIRING)
def test_an_alert_fires_and_says_what_to_do(case, tmp_path):
    inputs, minute, labels, summary = FIRING[case]
    rule = ALERTS[f"Draftgate{case.split(':')[0]}"]
    alert = {
        "exp_labels": labels | rule["labels"],
        "exp_annotations": {"summary": summary, "description": rule["annotations"]["description"]},
    }
    check = {"eval_time": f"{minute}m", "alertname": rule["alert"], "exp_alerts": [alert]}
    assert "SUCCESS" in promtool_test(tmp_path, inputs, alert_rule_test=[check])


@pytest.mark.parametrize("case", QUIET)
def test_no_alert_fires(case, tmp_path):
    inputs, minute = QUIET[case]
    checks = [{"eval_time": f"{minute}m", "alertname": name} for name in ALERTS]
    assert "SUCCESS" in promtool_test(tmp_path, inputs + HEALTHY, alert_rule_test=checks)


# Counts a minute. The busy replica drafts 4 at a time and the quiet one 2, so that a mean of
# their ratios differs from the ratio of their sums.
REPLICAS = {
    "drafts": (180, 60),
    "draft_tokens": (720, 120),
    "accepted_tokens": (600, 30),
    "decode_steps": (180, 120),
    "decode_tokens": (780, 150),
    "allowed_draft_tokens": (720, 240),
    "output_tokens": (780, 180),
}
FLEET = [
    *(
        counter(name, [count] * 10, instance=instance, **EAGLE)
        for name, counts in REPLICAS.items()
        for instance, count in zip("ab", counts, strict=True)
    ),
    *(
        counter(f"position_{name}_tokens", [count] * 10, instance=instance, position=0, **EAGLE)
        for name, counts in {"draft": (180, 60), "accepted": (160, 20)}.items()
        for instance, count in zip("ab", counts, strict=True)
    ),
    gauge("proposal_gain_ratio", "3x10", instance="a", **EAGLE),
    gauge("proposal_gain_ratio", "1x10", instance="b", **EAGLE),
    # An earlier drafter's counters stay, and stand still: it must get no ratio.
    *(counter(name, [0] * 10, **LOOKUP) for name in REPLICAS if name != "output_tokens"),
]


@pytest.mark.parametrize(
    ("record", "panel", "index", "expected"),
    [
        ("output_tokens:rate5m", "Output tokens/s", 0, 960 / 60),
        ("acceptance_rate:ratio_rate5m", "Acceptance rate", 0, 630 / 840),
        ("mean_accepted_length:ratio_rate5m", "Mean accepted length", 0, 1 + 630 / 240),
        ("tokens_per_step:ratio_rate5m", "Mean accepted length", 1, 930 / 300),
        ("proposal_length:ratio_rate5m", "Proposal length", 0, 960 / 300),
        ("proposal_gain:ratio_rate5m", "Gain from drafting", 0, 960 / (780 / 3 + 180)),
        ("position_acceptance_rate:ratio_rate5m", "Acceptance by position", 0, 180 / 240),
    ],
)
def test_a_figure_is_right_across_replicas(record, panel, index, expected, tmp_path):
    level = "position" if record.startswith("position") else "drafter"
    checks = [
        {
            "expr": f"sum by (drafter) (abs(({query}) - {expected}) < bool 1e-9)",
            "eval_time": "10m",
            "exp_samples": [{"labels": '{drafter="eagle"}', "value": 1}],
        }
        for query in (f"{level}:draftgate_{record}", queries()[panel][index])
    ]
    assert "SUCCESS" in promtool_test(tmp_path, FLEET, promql_expr_test=checks)


def test_the_gain_is_the_dashboards_first_panel():
    panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
    top_left = min(panels, key=lambda panel: (panel["gridPos"]["y"], panel["gridPos"]["x"]))
    assert panels[0]["title"] == top_left["title"] == "Gain from drafting"


def test_vllms_series_are_charted_under_the_drafter_of_their_own_replica(tmp_path):
    inputs = []
    for instance, drafter, waiting in [("a", EAGLE, 3), ("b", EAGLE, 4), ("c", LOOKUP, 20)]:
        queue = series("vllm:num_requests_waiting", MODEL | {"instance": instance, "engine": 0})
        inputs.append({"series": queue, "values": f"{waiting}x5"})
        inputs.append(gauge("output_tokens_per_second", "50x5", instance=instance, **drafter))
    expected = [
        {"labels": '{model_name="qwen",drafter="eagle"}', "value": 7},
        {"labels": '{model_name="qwen",drafter="lookup"}', "value": 20},
    ]
    checks = [
        {"expr": queries()["Queue"][0], "exp_samples": expected},
        {"expr": queries(drafter="eagle")["Queue"][0], "exp_samples": expected[:1]},
    ]
    assert "SUCCESS" in promtool_test(tmp_path, inputs, promql_expr_test=checks)
