"""The report, the table and the choice, from a recorded run and from awkward ones."""

import json
import re
import shlex
from html.parser import HTMLParser

import pytest
import yaml

from draftgate.measuring.measurements import Difference, Scenario
from draftgate.tuning.report.charts import BOTTOM, TOP, speedup_charts
from draftgate.tuning.report.html import render_report
from draftgate.tuning.report.terminal import config_comment, tune_table
from draftgate.tuning.results import OptionChange, read_results
from tests.unit.tuning_runs import RECORDED, arm, concluded, run_of

HOSTILE = "<script>alert('x')</script>\x1b[2J"


class Page(HTMLParser):
    """The tags of a report, and the text that follows each id."""

    def __init__(self, results):
        super().__init__()
        self.tags, self.text = [], {"": ""}
        self.feed(render_report(results, "draftgate serve"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if name := dict(attributes).get("id"):
            self.text[name] = ""

    def handle_data(self, data):
        self.text[next(reversed(self.text))] += data


@pytest.fixture
def recorded():
    return read_results(RECORDED)


def test_a_version_1_file_opens_with_nothing_lost(recorded):
    def within(part, whole):
        if isinstance(part, dict):
            return all(key in whole and within(value, whole[key]) for key, value in part.items())
        if isinstance(part, list):
            return len(part) == len(whole) and all(map(within, part, whole))
        return part == whole

    assert within(json.loads(RECORDED.read_text()), recorded.model_dump(mode="json"))


def test_a_version_1_file_is_reported_as_it_was_stored(recorded):
    stored = json.loads(RECORDED.read_text())["recommendation"]["reason"]
    assert stored in tune_table(recorded)
    assert stored in Page(recorded).text["recommendation"]


def test_no_name_can_break_out_of_the_configs_comment():
    winner = concluded(run_of(arm("a\nversion: 2\u2028x: \x1b", {3: [200, 201, 199]})))
    assert yaml.safe_load(config_comment("m", winner.recommendation, "tune") + "a: 1") == {"a": 1}


def test_the_report_leads_with_the_recommendation_and_fetches_nothing(recorded):
    page = Page(concluded(recorded))
    sections = [attributes["id"] for tag, attributes in page.tags if tag == "section"]
    assert sections == ["recommendation", "speed", "acceptance", "latency", "drafters", "run"]
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & attributes.keys()]


def test_the_heat_map_shows_the_counted_acceptance(recorded):
    stored = json.loads(RECORDED.read_text())["arms"][1]["measurements"]
    counts = [m["counters"] for m in stored if m["length"] == 4]
    accepted, drafted = (
        sum(c[f"position_{kind}_tokens"][1] for c in counts) for kind in ("accepted", "draft")
    )
    styles = [attributes.get("style") for _, attributes in Page(concluded(recorded)).tags]
    assert f"--share: {accepted / drafted:.0%}" in styles


@pytest.mark.parametrize("speeds", [[100, 101, 99], [1, 50, 99], [3000, 99, 500]])
def test_every_repeat_is_drawn_inside_the_chart_and_faster_is_higher(speeds):
    (chart,) = speedup_charts(run_of(arm("a", {4: speeds}), baseline=[100] * 3))
    heights = chart.series[0].points[0].repeats
    assert all(TOP <= y <= BOTTOM for y in heights)
    assert sorted(heights) == [y for _, y in sorted(zip(speeds, heights, strict=True))][::-1]
    assert 1 in [value for _, value in chart.y_ticks]


def test_the_speculative_config_can_be_pasted_into_a_shell():
    winner = arm("eagle", {3: [200, 201, 199]})
    winner.speculative_config = {"method": "eagle3", "model": "/it's $HOME/é"}
    line = Page(concluded(run_of(winner))).text["speculative-config"].splitlines()[0]
    flag, value = shlex.split(line)
    assert flag == "--speculative-config"
    assert json.loads(value) == {**winner.speculative_config, "num_speculative_tokens": 3}


def test_names_errors_and_outputs_stay_text():
    lossy = arm(HOSTILE, {3: [200, 201, 199]}, passed=False, error=HOSTILE, notes=[HOSTILE])
    lossy.changes = [OptionChange(option="env.A", baseline=None, value=HOSTILE)]
    wrong = Difference(verdict="divergence", prompt="line 1", position=0, expected="", got=HOSTILE)
    lossy.verification.scenarios = [Scenario(name="alone", requests=1, differences=[wrong])]
    results = concluded(run_of(lossy))
    results.name = results.workload.source = HOSTILE
    page = Page(results)
    assert "script" not in [tag for tag, _ in page.tags]
    assert "divergence (alone): the prompt at line 1" in page.text["drafters"]
    assert "\x1b" not in tune_table(results)


def test_a_run_in_which_no_drafter_started_still_has_a_report():
    page = Page(concluded(run_of(arm("eagle", {}, error="out of memory"))))
    assert "Serve with no drafter" in page.text["recommendation"]
    assert "out of memory" in page.text["drafters"]


def test_the_table_has_a_row_for_each_setting():
    speeds = {2: [101, 100, 100], 4: [200, 202, 198], "auto": [50, 50.5, 49.5]}
    rows = [
        re.split(" {2,}", line)
        for line in tune_table(concluded(run_of(arm("a", speeds)))).splitlines()
    ]
    assert rows[1] == ["none", "100.0 tok/s"]
    assert [(row[1], row[2], row[-1]) for row in rows[2:5]] == [
        ("2", "1.00×", "tie"),
        ("4", "2.00×", "faster"),
        ("auto", "0.50×", "slower"),
    ]


@pytest.mark.parametrize(
    ("speeds", "told"), [([90, 102, 113], True), ([50, 51, 49], False), ([200, 201, 199], False)]
)
def test_only_a_tie_with_no_drafter_is_followed_by_the_ways_to_settle_it(speeds, told):
    results = concluded(run_of(arm("my drafter", {2: speeds})))
    for text in (tune_table(results), render_report(results, "")):
        assert ("--repeats 6" in text) == ("--spec-tokens auto" in text) == told
    assert ("--drafter 'my drafter'" in tune_table(results)) == told
