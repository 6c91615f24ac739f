import dataclasses
import json
import shutil

import pytest

from draftgate.config.files import Document
from draftgate.config.validate import validate
from draftgate.drafters.resolved import resolve_config
from tests.tiny import checkpoint
from tests.unit import mock_hub


@pytest.fixture
def config(tmp_path):
    head = shutil.copytree(checkpoint("eagle3"), tmp_path / "head")
    target = str(checkpoint("target"))
    models = {"a": {"model": target, "drafter": {"model": str(head)}}, "b": {"model": target}}
    return validate({"models": models}, Document())


def test_a_resolved_config_has_a_plan_for_each_drafter_by_its_name_and_is_frozen(config):
    resolved = resolve_config(config)
    assert resolved.config.models["a"].drafter == "eagle3"
    assert [list(model.plans) for model in resolved.models.values()] == [
        ["eagle3", "none"],
        ["none"],
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        resolved.config = config
    with pytest.raises(TypeError):
        resolved.models["a"].plans["none"] = None


def test_two_resolutions_differ_only_in_the_model_whose_checkpoint_changed(config, tmp_path):
    before = resolve_config(config)
    assert resolve_config(config) == before
    file = tmp_path / "head" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"vocab_size": 7}))
    after = resolve_config(config)
    assert [after.models[name] == before.models[name] for name in "ab"] == [False, True]


def test_the_hub_is_asked_for_each_config_once(monkeypatch, tmp_path):
    with mock_hub.serving(monkeypatch, tmp_path) as hub:
        for name in ("target", "draft_model"):
            hub.publish(f"org/{name}", json.loads((checkpoint(name) / "config.json").read_text()))
        model = {"model": "org/target", "drafter": {"model": "org/draft_model"}}
        resolve_config(validate({"models": {"m": model}}, Document()))
        asked = sorted(repository for repository, file in hub.requests if file == "config.json")
        assert asked == ["org/draft_model", "org/target"]
