"""The manual's links lead somewhere, and its examples and names are those of the product."""

import argparse
import re
import shlex
import subprocess
from urllib.parse import urlsplit

import pytest
import yaml

from draftgate.cli import arguments
from draftgate.cli.main import COMMANDS, main
from draftgate.config.flags.misspellings import refuse_misspellings
from draftgate.config.load import load
from scripts.manual import rewritten
from tests.harness import ROOT
from tests.harness.manual import PAGES, README, anchors, examples, links

TEXT = "\n".join(page.read_text("utf-8") for page in PAGES)
CONFIGS = [text for page in PAGES for text in examples(page, "yaml") if "# values.yaml" not in text]
SCRIPTS = [text for page in PAGES for text in examples(page, "sh")]


def draftgate_lines():
    """The words after `draftgate`, as a program or as an image, whose default is `serve`."""
    for line in "\n".join(SCRIPTS).replace("\\\n", " ").replace("$RANK", "1").splitlines():
        if re.match(r"(\w+=\S+ +)*draftgate |docker run ", line):
            words = shlex.split(line, comments=True)
            words = words[words.index("draftgate") + 1 :]
            yield words if words[0] in COMMANDS else ["serve", *words]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    def is_broken(link):
        file = page.parent / link.path if link.path else page
        return not file.exists() or bool(link.fragment and link.fragment not in anchors(file))

    local = [link for link in map(urlsplit, links(page)) if not link.scheme]
    assert [link.geturl() for link in local if is_broken(link)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(README)}
    assert set(PAGES) - linked == {README}


@pytest.mark.parametrize("text", CONFIGS, ids=lambda text: next(iter(yaml.safe_load(text))))
def test_a_config_example_loads(text, tmp_path):
    (file := tmp_path / "example.yaml").write_text(text)
    loaded = load([], {}, file)
    refuse_misspellings(loaded.config, loaded.document, ())
    assert loaded.config.models.keys() == yaml.safe_load(text)["models"].keys()


class Parsed(Exception):
    pass


@pytest.mark.parametrize("words", list(draftgate_lines()), ids=" ".join)
def test_a_command_takes_the_arguments_that_the_manual_gives_it(words, tmp_path, monkeypatch):
    def and_stop(parse):
        def stopping(*args, **kwargs):
            parse(*args, **kwargs)
            raise Parsed

        return stopping

    monkeypatch.chdir(tmp_path)
    for file in (tmp_path / word for word in words if word.endswith(".yaml")):
        file.parent.mkdir(exist_ok=True)
        file.write_text(CONFIGS[0])
    for owner, name in ((arguments, "parse"), (argparse.ArgumentParser, "parse_args")):
        monkeypatch.setattr(owner, name, and_stop(getattr(owner, name)))
    with pytest.raises(Parsed):
        main(words)


def test_every_script_is_valid_shell_and_names_make_targets_that_exist():
    for script in SCRIPTS:
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", TEXT, re.MULTILINE)) <= set(targets)


def test_every_file_and_benchmark_that_it_names_exists():
    files = re.findall(
        r"(?<![\w/])(?:deploy|helm|docker|scripts|tests|benchmarks)/[\w./-]*\w", TEXT
    )
    files += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.([a-z_]+)", TEXT)]
    assert len(files) > 20
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_the_generated_tables_are_current():
    stale = [page.name for page, text in rewritten().items() if page.read_text("utf-8") != text]
    assert stale == [], "run `make manual`"


def test_every_series_that_it_names_is_in_the_generated_tables_or_the_rules():
    tables = re.findall(r"^\| `(draftgate_\w+)", rewritten()[ROOT / "docs/monitoring.md"], re.M)
    groups = yaml.safe_load((ROOT / "deploy/prometheus/rules.yaml").read_text())["groups"]
    rules = {rule["record"] for group in groups for rule in group["rules"] if "record" in rule}
    assert set(re.findall(r"`(draftgate_\w+)", TEXT)) == set(tables)
    assert set(re.findall(r"`(\w+:draftgate_[\w:]+)", TEXT)) == rules


def test_it_stays_short():
    assert len(TEXT.split()) <= 20_000
