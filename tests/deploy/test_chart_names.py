"""The names of a release's objects, where its own is long."""

import re

import pytest

from .tools import CHART, FLEET, MINIMAL, SEVERAL_NODES, render, render_all, run

pytestmark = pytest.mark.deploy

SCHEDULED = FLEET | {"job": FLEET["job"] | {"schedule": "@daily"}}
LABEL = re.compile(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?")
# A CronJob's Jobs, and a group's StatefulSets and their revisions, add to the name.
LONGEST = {"Service": 63, "Job": 63, "CronJob": 52, "LeaderWorkerSet": 48, "ScaledObject": 63}


def autoscaler(scaled):
    """As KEDA's getHpaName gives it. Its webhook refuses more than 63 characters."""
    given = scaled["spec"]["advanced"]["horizontalPodAutoscalerConfig"].get("name")
    return given or f"keda-hpa-{scaled['metadata']['name']}"


def names(values, release):
    found = set()
    for _, each in render_all(values | {"extraObjects": []}, release=release):
        kind, name = each["kind"], each["metadata"]["name"]
        assert len(name) <= LONGEST.get(kind, 253)
        found.add((kind, name))
        if kind == "ScaledObject":
            assert LABEL.fullmatch(autoscaler(each))
            found.add(("HorizontalPodAutoscaler", autoscaler(each)))
    return found


@pytest.mark.parametrize("values", [FLEET, SCHEDULED, SEVERAL_NODES], ids=["job", "cron", "group"])
@pytest.mark.parametrize("length", [45, 47, 53])
def test_long_releases_get_names_that_fit_and_differ(values, length):
    one, other = (names(values, "r" * (length - 1) + last) for last in "ab")
    assert one and not one & other


def test_long_overrides_get_names_that_fit_and_differ():
    one, other = (names(SCHEDULED | {"fullnameOverride": "f" * 62 + last}, last) for last in "ab")
    assert one and not one & other


def test_names_that_fit_stay_as_they_were():
    manifests = render(SCHEDULED, release="r" * 44)
    assert autoscaler(manifests["scaledobject"]) == f"keda-hpa-{'r' * 44}-draftgate"
    assert manifests["job"]["metadata"]["name"] == f"{'r' * 44}-d-train"
    # KEDA refuses a second ScaledObject for a workload, so a new name would stop an upgrade.
    scaled = render(SCHEDULED, release="r" * 53)["scaledobject"]
    assert scaled["metadata"]["name"] == f"{'r' * 53}-draftgate"


def test_long_versions_and_overrides_still_make_labels(tmp_path):
    version = f"1.2.3-{'branch.' * 8}7+abc"
    versions = (f"--version={version}", f"--app-version=2+{version}")
    run("helm", "package", CHART, *versions, "--destination", tmp_path)
    [package] = tmp_path.iterdir()
    cut_at_dashes = dict.fromkeys(("nameOverride", "fullnameOverride"), "n" * 61 + "--n")
    metadata = render(MINIMAL | cut_at_dashes, chart=package)["service"]["metadata"]
    texts = [metadata["name"], *metadata["labels"].values()]
    assert [text for text in texts if not LABEL.fullmatch(text)] == []
