"""A changed config file, applied to a running server."""

import signal

import pytest

from tests import harness
from tests.faults.support import COMMAND, DRAFTERS, TARGET, ask, code, in_flight, model, serve
from tests.harness import ROOT, wait_for

START = {"a": model(drafters=DRAFTERS, drafter="second"), "b": model()}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    (file := tmp_path_factory.mktemp("keys") / "api").write_text("old")
    return file


@pytest.fixture(scope="module")
def shared(keys):
    with serve("--max-n", 5, models=START, env={"DRAFTGATE_API_KEY_FILE": str(keys)}) as gateway:
        gateway.http.headers["Authorization"] = "Bearer old"
        yield gateway


@pytest.fixture
def gateway(shared):
    yield shared
    assert shared.reload({"models": START}).is_success


def actions(response):
    return {each["name"]: each["action"] for each in response.json()["models"]}


def engines(gateway):
    return {engine.pid for engine in gateway.engines()}


def worked(gateway):
    return gateway.metrics().get("draftgate_last_reload_successful")


def with_a(**settings):
    return {
        "models": START | {"a": model(**{"drafters": DRAFTERS, "drafter": "second"} | settings)}
    }


def test_a_new_model_starts_and_a_removed_one_drains(gateway, tmp_path):
    wanted, before = (
        {"models": {"a": START["a"], "c": model(model=str(ROOT / "docs"))}},
        engines(gateway),
    )
    plan = gateway.reload(wanted, dry_run=True)
    assert actions(plan) == {"a": "keep", "b": "stop", "c": "start"}
    assert engines(gateway) == before and ask(gateway, model="b").is_success
    with in_flight(gateway, model="b", until=str(tmp_path / "go")) as [running]:
        assert gateway.reload(wanted, wait=False).status_code == 202
        wait_for(lambda: gateway.model("b")["state"] == "draining")
        assert code(gateway.reload(wanted)) == (409, "busy")
        (tmp_path / "go").touch()
        assert running.result().is_success
    wait_for(
        lambda: gateway.admin("/admin/models", "GET").json()["last_reload"]["outcome"] == "done"
    )
    assert code(ask(gateway, model="b")) == (404, "model_not_found")
    assert ask(gateway, model="c").json()["model"] == "c"
    assert len(engines(gateway)) == 2 and len(engines(gateway) & before) == 1
    assert gateway.metrics().values("draftgate_engine_up") == [1, 1]


def test_a_changed_model_swaps_with_its_requests_held(gateway, tmp_path):
    wanted = with_a(engine={"wait_for": str(tmp_path / "go"), "seed": 7}, aliases=["too"])
    response = gateway.reload(wanted, wait=False)
    assert response.json()["models"][0]["changed"] == ["aliases", "engine"]
    wait_for(lambda: gateway.model("a")["state"] == "swapping")
    with in_flight(gateway, model="a", act="echo") as [held]:
        assert ask(gateway, model="b").is_success
        (tmp_path / "go").touch()
        assert held.result().json()["options"]["seed"] == 7
    wait_for(lambda: ask(gateway, model="too").is_success)


def test_a_model_that_fails_takes_the_whole_reload_back(gateway):
    wanted = with_a(engine={"fail_if": "/"}, aliases=["too"])
    wanted["models"] |= {"bad": model(engine={"fail_if": "/"}), "good": model()}
    response = gateway.reload(wanted)
    assert code(response) == (502, "reload_failed") and response.text.count("bad weights") == 2
    assert "fail_if" not in ask(gateway, model="a", act="echo").json()["options"]
    names = [card["id"] for card in gateway.http.get("/v1/models").json()["data"]]
    assert (names, worked(gateway)) == (["a", "b"], 0)
    assert actions(gateway.reload(wanted, dry_run=True))["a"] == "swap"


def test_a_length_and_a_models_limits_change_with_no_restart(gateway, tmp_path):
    before = engines(gateway)
    for length in (3, 1, "auto"):
        drafters = DRAFTERS | {"second": DRAFTERS["second"] | {"num_speculative_tokens": length}}
        assert actions(gateway.reload(with_a(drafters=drafters)))["a"] == "set_length"
        assert gateway.model("a")["num_speculative_tokens"] == length
    response = gateway.reload(with_a(max_queued_requests=1, capture=str(tmp_path)))
    assert actions(response) == {"a": "update", "b": "keep"}
    with in_flight(gateway, model="a", until=str(tmp_path / "go")):
        assert code(ask(gateway, model="a")) == (503, "queue_full")
        (tmp_path / "go").touch()
    wait_for(lambda: gateway.model("a")["capture"]["captured"] == 1)
    assert engines(gateway) == before


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("models: [", "bad YAML"),
        ({"models": {"a": {"model": TARGET, "engine": {"sede": 1}}}}, "Did you mean 'seed'"),
        ({"models": {"a": model(drafter="eagle3")}}, "needs a draft checkpoint"),
    ],
)
def test_a_bad_config_changes_nothing_and_says_why(gateway, config, words):
    before = engines(gateway)
    response = gateway.reload(config)
    assert code(response) == (422, "bad_config") and words in response.text
    wait_for(lambda: words in gateway.log)
    assert (engines(gateway), worked(gateway)) == (before, 0)
    assert gateway.reload({"models": START}).is_success and worked(gateway) == 1


def test_flags_beat_the_file_and_what_needs_a_restart_is_named(gateway):
    server = {"max_n": 9, "max_sequences": 2, "host": "127.0.0.2"}
    answer = gateway.reload({"server": server, "models": START}).json()
    assert (answer["applied"], answer["needs_restart"]) == (
        ["server.max_sequences"],
        ["server.host"],
    )
    assert code(ask(gateway, model="a", n=6)) == (400, "n_too_large")
    assert code(ask(gateway, model="a", n=3)) == (400, "too_many_sequences")
    wait_for(lambda: "until the server is restarted: server.host" in gateway.log)


def test_sighup_reads_the_keys_again(gateway, keys):
    keys.write_text("new")
    gateway.process.send_signal(signal.SIGHUP)
    wait_for(lambda: ask(gateway, model="a").status_code == 401)
    assert ask(gateway, model="a", headers={"Authorization": "Bearer new"}).is_success
    keys.write_text("old")
    wait_for(lambda: gateway.admin("/admin/reload", dry_run=True).is_success)


def test_a_model_keeps_its_gpu_when_others_come_and_go():
    def gpus(name):
        return ask(gateway, model=name, act="echo").json()["options"].get("device_ids")

    with serve(models={"a": model()}, env={"AS_ON_GPUS": "1"}) as gateway:
        assert actions(gateway.reload({"models": {"b": model(), "a": model()}}))["a"] == "keep"
        assert (gpus("a"), gpus("b")) == (None, [1])
        assert actions(gateway.reload({"models": {"b": model()}}))["b"] == "keep"
        assert gateway.reload({"models": {"b": model(), "c": model(devices=[1])}}).is_success
        assert (gpus("b"), gpus("c")) == ([0], [1])


def test_with_no_config_file_there_is_nothing_to_reload():
    with harness.serve(None, TARGET, command=COMMAND) as gateway:
        assert code(gateway.admin("/admin/reload")) == (409, "no_config_file")
        gateway.process.send_signal(signal.SIGHUP)
        wait_for(lambda: gateway.log.count("nothing to reload") == 2)
        assert ask(gateway).is_success


def test_a_change_of_something_else_leaves_the_operators_drafter(gateway):
    assert gateway.change("a", drafter="none").is_success
    before = engines(gateway)
    assert actions(gateway.reload(with_a(hold_timeout=77)))["a"] == "update"
    view = gateway.model("a")
    assert (view["drafter"], view["fallback"], engines(gateway)) == ("none", False, before)
    assert actions(gateway.reload(with_a(drafter="first")))["a"] == "swap"
    assert gateway.model("a")["drafter"] == "first"


def test_a_mistyped_dry_run_is_no_real_one(gateway):
    response = gateway.reload({"models": {"b": START["b"]}}, **{"dry-run": True})
    assert code(response) == (400, "invalid_request")
    assert ask(gateway, model="a").is_success


def test_what_a_flag_overrules_in_the_file_is_named():
    with serve("--drafter", "first", "--only", "a", models=START) as gateway:
        answer = gateway.reload({"models": START}).json()
        assert answer["overruled"] == ["models.a.drafter", "models.b"]
        wait_for(lambda: "beat these in the file: models.a.drafter" in gateway.log)


def test_a_reload_that_adds_the_first_key_keeps_it_from_the_engine():
    flat = {"model": TARGET}
    with harness.serve(flat, command=COMMAND, env={"DRAFTGATE_ADMIN_KEY": ""}) as gateway:
        gateway.rewrite(flat | {"api_key": "k"})
        gateway.process.send_signal(signal.SIGHUP)
        wait_for(lambda: ask(gateway).status_code == 401)
        seen = ask(gateway, act="echo", headers={"Authorization": "Bearer k"}).json()["headers"]
        assert "authorization" not in seen
