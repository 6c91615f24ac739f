import json
import socket
import ssl
import subprocess

import pytest

from draftgate.config.schema import Model
from draftgate.drafters.checkpoints import hub as hub_module
from draftgate.drafters.resolved import resolve_entry
from draftgate.supervisor.setup import Setup, relearned
from tests.unit import mock_hub
from tests.unit.checkpoints import (
    BODY,
    DFLASH,
    EAGLE3,
    FC,
    TARGET,
    WITH_MTP,
    as_if_installed,
    header,
    only,
    plan,
    said,
    write,
)

WRONG_FC = {"fc.weight": [64, 128]}
DRAFT = {"model": "org/draft"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub.serving(monkeypatch, tmp_path / "home") as served:
        served.publish("org/target", TARGET, BODY)
        served.publish("org/draft", EAGLE3, FC)
        yield served


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def cache(folder, repo, config, tensors):
    root = folder / f"models--{repo.replace('/', '--')}"
    write(root / "snapshots" / ("a" * 40), config, tensors)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text("a" * 40)


def test_only_configs_and_headers_are_fetched(hub):
    files = hub.publish("org/draft", EAGLE3, WRONG_FC)
    assert "takes 128" in only(plan("org/target", DRAFT), "error")
    assert hub.sent == len(json.dumps(TARGET)) + len(files["config.json"]) + len(header(WRONG_FC))


def test_a_mirror_that_ignores_ranges_gives_the_same_answer(hub):
    hub.publish("org/draft", EAGLE3, WRONG_FC)
    hub.honours_ranges = False
    assert "takes 128" in only(plan("org/target", DRAFT), "error")


def test_of_many_shards_only_the_one_that_holds_mtp_is_opened(hub):
    files = hub.publish("org/big", WITH_MTP)
    index = {f"model.layers.{n}.weight": f"{n}.safetensors" for n in range(12)}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": index}).encode()
    assert "no MTP tensors" in only(plan("org/big", {"method": "mtp"}), "error")

    index["mtp.fc.weight"] = "7.safetensors"
    files["model.safetensors.index.json"] = json.dumps({"weight_map": index}).encode()
    files["7.safetensors"] = header({"mtp.fc.weight": [1]})
    assert plan("org/big", {"method": "mtp"}).findings == ()
    assert {name for _, name in hub.requests if name.endswith("tensors")} == {"7.safetensors"}


@pytest.mark.parametrize(
    ("drafter", "words"),
    [
        ({"model": "org/gated"}, "org/gated is gated"),
        ({"model": "org/absent"}, "no such repository"),
        ({"model": "org/broken"}, "broken JSON"),
        ({"model": "org/draft", "revision": "v9"}, "no revision 'v9'"),
        ({"model": "not an id"}, "neither a folder nor a hub id"),
        ({"model": "./absent"}, "there is no folder"),
        ({"model": "s3://bucket/draft"}, "remote storage"),
    ],
)
def test_each_failure_has_its_own_warning_and_the_drafter_still_runs(hub, drafter, words):
    hub.publish("org/gated", EAGLE3)
    hub.tokens["org/gated"] = "secret"
    hub.publish("org/broken", {})["config.json"] = b"<html>"
    result = plan("org/target", {"method": "eagle3", **drafter})
    assert words in only(result, "warning")
    assert result.speculation.vllm_config == {"method": "eagle3", **drafter}
    assert not result.checked


@pytest.mark.parametrize("status", [403, 429, 503])
def test_another_answer_is_reported_with_its_status(hub, status):
    hub.status = status
    assert f"HTTP {status}" in only(plan("org/target", {"method": "mtp"}), "warning")


def test_no_network_is_a_warning_about_each_checkpoint(hub, closed_port):
    result = plan("org/target", DRAFT, env={"HF_ENDPOINT": closed_port})
    assert [f.place for f in result.findings] == ["models.m.model", "models.m.drafters.d"]
    assert all("cannot be reached" in message for message in said(result, "warning"))
    assert result.speculation.vllm_config == DRAFT


def test_a_silent_hub_is_given_up_whatever_the_hubs_own_timeouts(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "QUIET_SECONDS", 0.05)
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "100000")
    hub.answering.clear()
    assert "ReadTimeout" in only(plan("org/target", {"method": "mtp"}), "warning")


def test_a_token_comes_from_the_option_the_models_environment_or_the_login(hub, tmp_path):
    hub.tokens["org/draft"] = "secret"
    assert plan("org/target", DRAFT, engine={"hf_token": "secret"}).findings == ()
    assert plan("org/target", DRAFT, env={"HF_TOKEN": "secret"}).findings == ()
    (tmp_path / "token").write_text("secret\r\n")
    assert plan("org/target", DRAFT, env={"HF_HOME": str(tmp_path)}).findings == ()


def test_a_malformed_token_is_not_printed(hub):
    result = plan("org/target", {"method": "mtp"}, env={"HF_TOKEN": "secret\nsecret"})
    assert "secret" not in only(result, "warning")


def test_a_proxy_in_the_models_environment_is_used(hub, closed_port):
    env = {"HTTP_PROXY": closed_port}
    assert plan("org/target", DRAFT, env=env).findings == ()  # exempt by no_proxy
    result = plan("org/target", {"method": "mtp"}, env=env | {"no_proxy": ""})
    assert "cannot be reached" in only(result, "warning")


def test_target_and_drafter_each_have_their_revision(hub):
    hub.publish("org/target", TARGET | {"hidden_size": 96}, revision="wide")
    hub.publish("org/draft", DFLASH, FC, revision="refs/pr/1")
    result = plan("org/target", DRAFT | {"revision": "refs/pr/1"}, engine={"revision": "wide"})
    assert "makes 96" in only(result, "error")
    assert result.speculation.method == "dflash"


def test_offline_the_cache_is_read_and_the_hub_is_left_alone(hub, tmp_path):
    offline = {"env": {"HF_HUB_OFFLINE": "1"}}
    cache(tmp_path / "home" / "hub", "org/target", TARGET, BODY)
    assert "HF_HUB_OFFLINE is set" in only(plan("org/target", DRAFT, **offline), "warning")
    cache(tmp_path / "downloads", "org/draft", EAGLE3, WRONG_FC)
    engine = {"download_dir": str(tmp_path / "downloads")}
    assert "takes 128" in only(plan("org/target", DRAFT, engine=engine, **offline), "error")
    assert hub.requests == []


def test_the_cache_stands_in_for_a_failing_hub_but_not_for_a_working_one(hub, tmp_path):
    cache(tmp_path / "home" / "hub", "org/target", TARGET, BODY)
    cache(tmp_path / "home" / "hub", "org/draft", EAGLE3, WRONG_FC)
    assert plan("org/target", DRAFT).findings == ()
    hub.status = 503
    assert "takes 128" in only(plan("org/target", DRAFT), "error")


def test_a_subfolder_on_the_hub_is_read_and_left_for_vllm_to_fetch(hub, monkeypatch):
    as_if_installed(monkeypatch, "0.35.0")
    hub.publish("org/target", DFLASH, FC, folder="draft/")
    result = plan("org/target", {"subfolder": "draft"})
    assert result.speculation.vllm_config == {"method": "dflash", "subfolder": "draft"}
    assert (result.errors, result.checked) == ((), True)


def test_one_429_changes_no_length(hub):
    hub.publish("org/draft", DFLASH | {"block_size": 8}, FC)
    hub.busy = 1
    result = plan("org/target", DRAFT)
    assert (result.speculation.candidates, result.checked) == ((0, 1, 3, 5, 7), True)


def test_lengths_that_the_hub_withheld_are_learnt_from_what_vllm_has_fetched(hub, tmp_path):
    hub.status = 503
    model = Model(model="org/target", drafter=DRAFT | {"method": "dflash"})
    guessed = Setup.of(resolve_entry("m", model), None)
    assert guessed.choice.plan.speculation.candidates[-1] == 15 and relearned(guessed) is None
    cache(tmp_path / "home/hub", "org/target", TARGET, BODY)
    cache(tmp_path / "home/hub", "org/draft", DFLASH | {"block_size": 8}, FC)
    assert relearned(guessed).choice.plan.speculation.candidates == (0, 1, 3, 5, 7)


def test_a_companys_certificate_in_the_systems_store_is_trusted(hub, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    names = "-subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {key} -out {certificate} {names}"
    subprocess.run(command.split(), check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    hub.socket = context.wrap_socket(hub.socket, server_side=True)
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("http", "https"))
    assert not plan("org/target", DRAFT).checked
    hub_module._trust.cache_clear()
    monkeypatch.setattr(
        ssl.SSLContext, "load_default_certs", lambda self: self.load_verify_locations(certificate)
    )
    assert plan("org/target", DRAFT).checked
    hub_module._trust.cache_clear()
