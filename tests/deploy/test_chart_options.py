"""The chart's verdict on a config, beside the gateway's own."""

import json
import random
from pathlib import Path

import pytest
import yaml

from draftgate.config.dump import to_yaml
from draftgate.config.fields import expand_dots
from draftgate.config.flags.misspellings import option_fault
from draftgate.config.flags.refused import REFUSED, refusal
from draftgate.config.nodes import Nodes
from draftgate.config.schema import Config
from draftgate.config.vllm.facts import TargetVllm, known
from scripts import chart_facts

from .tools import MINIMAL, Failed, render

pytestmark = pytest.mark.deploy

FIRST_CHART = json.loads((Path(__file__).parent / "data/first_chart.json").read_text())


def renders(engine, **values):
    try:
        return bool(render(MINIMAL | {"models": {"m": {"model": "m", "engine": engine}}} | values))
    except Failed:
        return False


@pytest.mark.parametrize("case", FIRST_CHART)
def test_the_first_charts_values_render_what_they_did(case):
    manifests = render(case["values"])
    assert {name: manifests[name] for name in case["manifests"]} == case["manifests"]


def test_the_generated_files_have_not_drifted():
    assert json.loads(chart_facts.OPTIONS.read_text()) == chart_facts.options(), "run make facts"
    assert json.loads(chart_facts.SCHEMA.read_text()) == chart_facts.schema(), "run make facts"


def test_a_written_config_is_a_values_file_and_reaches_the_pod_whole(tmp_path):
    drafters = {
        "ngram": {"method": "ngram", "num_speculative_tokens": None},
        "trained": {"model": "/data/run-1/drafter", "candidate_lengths": [0, 3]},
    }
    model = {"model": "a/b", "drafters": drafters, "drafter": "trained", "capture": "/data/t"}
    model["engine"] = {"max_model_len": 2**20, "compilation_config": {"mode": 0}}
    config = Config.model_validate({"server": {"max_sequences": 9}, "models": {"qwen": model}})
    (tmp_path / "draftgate.yaml").write_text(to_yaml(config) + "x-notes: mine\n")
    own = {"image": MINIMAL["image"], "data": {"persistent": True}}
    manifests = render(own, f"--values={tmp_path / 'draftgate.yaml'}")
    mounted = yaml.safe_load(manifests["configmap"]["data"]["config.yaml"])
    assert Config.model_validate(mounted) == config


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"engine": {"max_modle_len": 8}}, r"m\.engine\.max_modle_len: .*mean max_model_len"),
        ({"engine": {"max-num": 8}}, "could be .*max_num_batched_tokens"),
        ({"engine": {"enforce_eager": "maybe"}}, "is a switch"),
        ({"engine": {"dtype": "float7"}}, "takes one of auto"),
        ({"engine": {"grpc": True}}, "serves HTTP only"),
        ({"engine": {"served_model": "x"}}, "`aliases:` adds more"),
        ({"engine": {"speculative_config.method": "ngram"}}, "declare the drafter"),
        ({"drafter": {"method": "mtp", "engine": {"seeed": 1}}}, r"m\.drafter\.engine\.seeed"),
        ({"drafters": {"a": {"method": "mtp", "engine": {"port": 1}}}}, r"drafters\.a\.engine\.p"),
    ],
)
def test_an_option_that_would_end_the_pod_stops_helm(model, message):
    with pytest.raises(Failed, match=message):
        render(MINIMAL | {"models": {"m": {"model": "m", **model}}})


def test_naming_a_newer_vllm_lets_unknown_options_pass_but_not_refused_ones():
    assert not renders({"from_the_future": 1})
    assert renders({"from_the_future": 1}, vllmVersion="0.99.0")
    assert renders({"from_the_future": 1}, vllmVersion=0.99)
    assert not renders({"api_key": "k"}, vllmVersion="0.99.0")
    oldest, newest = known()[0], known()[-1]
    switch = next(
        n for n, o in newest.options.items() if o.values == "0" and n not in oldest.options
    )
    assert renders({switch: True})
    assert not renders({switch: True}, vllmVersion=oldest.version)


def test_a_refused_option_that_is_turned_off_passes_whatever_it_takes():
    assert renders({"port": False}) and not renders({"port": 1})


@pytest.mark.parametrize("facts", known(), ids=lambda facts: facts.version)
def test_helm_and_check_agree_on_a_spread_of_options(facts):
    draw, verdicts = random.Random(0), set()
    # The sizes and the nodes have checks of their own.
    names = [n for n in facts.options if n not in Nodes.model_fields and "parallel" not in n]
    for name in draw.sample(names, 80 if facts == known()[-1] else 20) + draw.sample(
        sorted(REFUSED), 10
    ):
        option = facts.options.get(name)
        spellings = [
            name,
            name.replace("_", "-"),
            f"{name}x",
            *(option.negations if option else ()),
        ]
        values = [True, False, 3, 0.5, "7", "words", None, *(option.choices[:4] if option else ())]
        engine = {draw.choice(spellings): draw.choice(values)}
        fits = not any(
            refusal(key, value) or option_fault(TargetVllm(facts, None), key, value)
            for key, value in expand_dots(engine).items()
        )
        assert renders(engine, vllmVersion=facts.version) == fits, engine
        verdicts.add(fits)
    assert verdicts == {True, False}
