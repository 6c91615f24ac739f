"""A reload leaves the file's state or the one before it, and a new engine gets what the old had."""

import json
import shutil
import socket

import pytest

from tests.faults.support import DRAFTERS, ask, code, in_flight, model, post, raw, serve, wait_state
from tests.harness import wait_for


def checkpoint(folder, word):
    folder.mkdir(exist_ok=True)
    (folder / "weights.txt").write_text(word)
    return str(folder)


def who(gateway, name="m"):
    return ask(gateway, model=name, act="who").raise_for_status().json()


def pids(gateway):
    return {engine.pid for engine in gateway.engines()}


def load(gateway, name, path, into="m"):
    body = {"lora_name": name, "lora_path": path, "load_inplace": True}
    return gateway.admin("/v1/load_lora_adapter", json=body, model=into)


@pytest.fixture
def entry(tmp_path):
    """A model with a target, a head, an adapter and a chat template of its own."""
    (tmp_path / "chat.jinja").write_text("old")
    head = {"method": "draft_model", "model": checkpoint(tmp_path / "head", "old")}
    engine = {
        "lora_modules": [f"sql={checkpoint(tmp_path / 'sql', 'old')}"],
        "chat_template": str(tmp_path / "chat.jinja"),
    }
    settings = {"drafters": {"head": head, **DRAFTERS}, "engine": engine, "max_restarts": 0}
    return model(**settings) | {"model": checkpoint(tmp_path / "target", "old")}


def test_each_local_file_that_was_replaced_is_loaded(entry, tmp_path):
    config = {"models": {"m": entry}}
    files = {"target": "target/weights.txt", "head": "head/weights.txt", "template": "chat.jinja"}
    with serve(**config) as gateway:
        (tmp_path / "chat.jinja").write_text("old")  # As Kubernetes rewrites a ConfigMap.
        assert gateway.reload(config).json()["models"][0]["action"] == "keep"
        assert load(gateway, "sql", checkpoint(tmp_path / "other", "operator's")).is_success
        for part, file in (files | {"adapter": "sql/weights.txt"}).items():
            assert who(gateway, "sql")["adapter"] == "operator's"
            (tmp_path / file).write_text("new")
            report = gateway.reload(config).json()
            changed = ["files" if part == "template" else "weights"]
            assert (report["serving"], report["models"][0]["changed"]) == ("file", changed)
            assert who(gateway, "sql")[part] == "new"


def test_replaced_files_are_loaded_whichever_drafter_serves(entry, tmp_path):
    config = {"models": {"m": entry}}
    with serve(**config, server={"max_rollback_bytes": 0}) as gateway:
        checkpoint(tmp_path / "head", "broken")
        gateway.engines()[0].kill()
        wait_for(lambda: gateway.model()["fallback"] and gateway.model()["state"] == "ready")
        checkpoint(tmp_path / "head", "mended")
        assert gateway.reload(config).is_success and who(gateway)["head"] == "mended"

        assert gateway.change("m", drafter="second", num_speculative_tokens=3).is_success
        checkpoint(tmp_path / "target", "new")
        assert gateway.reload(config).is_success
        assert [who(gateway)[key] for key in ("target", "drafter", "length")] == [
            "new",
            "second",
            3,
        ]

        checkpoint(tmp_path / "target", "broken")
        response = gateway.reload(config)
        assert "serves, except for m." in response.text and "nothing serves now" in response.text


def test_a_checkpoint_that_was_overwritten_with_a_bad_one_is_gone_back_to(entry, tmp_path):
    with serve(models={"m": entry}) as gateway:
        before = who(gateway, "sql")
        for name in ("target", "head", "sql"):
            checkpoint(tmp_path / name, "broken")
        (tmp_path / "chat.jinja").write_text("new")
        assert code(gateway.reload({"models": {"m": entry}})) == (502, "reload_failed")
        assert who(gateway, "sql") == before
        assert gateway.admin("/admin/models", "GET").json()["last_reload"]["serving"] == "before"


@pytest.mark.parametrize("damage", ["gone", "empty", "cut short"])
def test_a_drafter_that_cannot_load_costs_no_swap(entry, tmp_path, damage):
    with serve(models={"m": entry | {"drafter": "none"}}) as gateway:
        before = pids(gateway)
        shutil.rmtree(head := tmp_path / "head")
        if damage != "gone":
            head.mkdir()
        if damage == "cut short":
            header = json.dumps({"w": {"data_offsets": [0, 100]}}).encode()
            (head / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
        refusals = gateway.change("m", drafter="head"), gateway.reload({"models": {"m": entry}})
        assert list(map(code, refusals)) == [(422, "bad_pairing"), (422, "bad_config")]
        assert all(str(head) in each.text for each in refusals) and pids(gateway) == before


def test_a_model_that_comes_back_has_all_that_it_had(entry, tmp_path):
    with serve(models={"m": entry}) as gateway:
        assert gateway.change("m", drafter="second", num_speculative_tokens=3).is_success
        assert load(gateway, "x", checkpoint(tmp_path / "x", "x")).is_success
        before = who(gateway, "x")
        failing = model(engine={"fail_if": "/"})
        for other in (failing, failing | {"model": entry["model"]}):  # Another, and a rename.
            assert code(gateway.reload({"models": {"n": other}})) == (502, "reload_failed")
            assert who(gateway, "x") == before
        refused = gateway.reload({"models": {"m": entry | {"aliases": ["x"]}}})
        assert code(refused) == (422, "bad_config") and "an adapter that was loaded" in refused.text


def test_a_reload_during_a_swap_is_compared_with_what_that_leaves(tmp_path):
    slow = DRAFTERS["second"] | {"engine": {"wait_for": str(tmp_path / "go")}}
    with serve(drafters=DRAFTERS | {"slow": slow}) as gateway:
        assert gateway.change("m", wait=False, drafter="slow").status_code == 202
        wait_state(gateway, "swapping")
        gateway.rewrite({"models": {"m": model(drafters=DRAFTERS)}})
        head = b"POST /admin/reload HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer test-admin-key\r\n"
        with raw(gateway, head + b"\r\n"):
            wait_for(lambda: "by a reload" in gateway.change("m", drafter="none").text)
            (tmp_path / "go").touch()
            wait_for(lambda: "Reload done" in gateway.log)
        assert who(gateway)["drafter"] == "first"


def test_capture_ends_even_if_the_rest_of_the_reload_fails(tmp_path):
    with serve(capture=str(tmp_path)) as gateway:
        wanted = {"models": {"m": model(capture="off", engine={"fail_if": "/"})}}
        assert code(gateway.reload(wanted)) == (502, "reload_failed")
        assert ask(gateway, prompt="private").is_success
        assert gateway.model()["capture"] is None and list(tmp_path.iterdir()) == []


def test_a_held_request_follows_its_alias_to_a_new_model(tmp_path):
    new = model(aliases=["chat"], engine={"wait_for": str(tmp_path / "go")})
    with serve(aliases=["chat"]) as gateway:
        wanted = {"models": {"n": new | {"model": checkpoint(tmp_path / "new", "new")}}}
        assert gateway.reload(wanted, wait=False).status_code == 202
        wait_for(lambda: "n: loading" in gateway.log)
        assert code(ask(gateway, model="n")) == (503, "model_loading")
        with in_flight(gateway, model="chat", act="who") as [held]:
            (tmp_path / "go").touch()
            assert held.result().json()["target"] == "new"


def test_a_reloads_swap_lifts_a_quarantine_and_one_request_never_costs_the_drafter():
    with serve(drafters=DRAFTERS, max_restarts=0) as gateway:
        assert code(ask(gateway, act="crash")) == (502, "engine_failed_twice")
        assert code(ask(gateway, act="crash")) == (400, "request_quarantined")
        assert wait_state(gateway, "ready")["drafter"] == "first"
        assert gateway.reload(
            {"models": {"m": model(drafters=DRAFTERS, engine={"seed": 1})}}
        ).is_success
        assert code(ask(gateway, act="crash")) == (502, "engine_failed_twice")


def test_a_stream_that_is_not_read_holds_up_no_swap_and_loses_nothing():
    with serve(drafters=DRAFTERS, drain_timeout=20) as gateway:
        with raw(gateway, post({"stream": True, "size": 10_000, "max_tokens": 2000})) as client:
            wait_for(lambda: gateway.metrics().get("draftgate_buffered_bytes") > 2**20)
            assert gateway.change("m", drafter="second").status_code == 200
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
            text = bytearray()
            while not text.endswith(b"\r\n0\r\n\r\n"):
                text += client.recv(2**20)
        assert text.count(b"x") >= 2000 * 10_000 and b"[DONE]" in text[-40:]
        wait_for(lambda: gateway.metrics().get("draftgate_buffered_bytes") == 0)


def test_the_oldest_stored_responses_go_at_the_limit():
    with serve(models={"m": model(max_stored_bytes="25kB"), "n": model()}) as gateway:
        for name in "abc":
            ask(gateway, "/v1/responses", model="m", request_id=name, stored_size=10_000)
        assert gateway.reload({"models": {"m": model(engine={"seed": 1}), "n": model()}}).is_success
        found = [gateway.http.get(f"/v1/responses/{name}").status_code for name in "abc"]
        assert found == [404, 200, 200]


def test_a_restart_that_the_host_blocks_can_be_left_and_a_drafter_cannot_pass_for_the_host(
    tmp_path,
):
    def filling(file):
        return {"fail_if": str(file), "fail_with": "OSError: [Errno 28] No space left on device"}

    greedy = DRAFTERS["first"] | {"engine": filling(tmp_path / "drafter")}
    with serve(drafters={"greedy": greedy}) as gateway:
        (tmp_path / "drafter").touch()
        gateway.engines()[0].kill()
        wait_for(lambda: (view := gateway.model())["last_swap"] and view["last_swap"]["error"])
        assert (wait_state(gateway, "ready")["fallback"], who(gateway)["drafter"]) == (True, "none")

        assert gateway.reload({"models": {"m": model(engine=filling(tmp_path / "all"))}}).is_success
        (tmp_path / "all").touch()
        gateway.engines()[0].kill()
        wait_for(
            lambda: (
                "No space" in str(gateway.model()["last_error"])
                and gateway.model()["state"] == "restarting"
            )
        )
        assert gateway.reload({"models": {"m": model()}}).is_success and ask(gateway).is_success


@pytest.mark.parametrize("room", ["1GB", 0])
def test_a_loaded_adapter_comes_back_as_it_was_or_is_reported_lost(entry, tmp_path, room):
    with serve(models={"m": entry}, server={"max_rollback_bytes": room}) as gateway:
        assert load(gateway, "x", checkpoint(tmp_path / "x", "old")).is_success
        checkpoint(tmp_path / "x", "new")
        failed = gateway.reload({"models": {"m": entry | model(engine={"fail_if": "/"})}})
        assert code(failed) == (502, "reload_failed")
        serving = gateway.admin("/admin/models", "GET").json()["last_reload"]["serving"]
        if room:
            assert (serving, who(gateway, "x")["adapter"]) == ("before", "old")
        else:
            assert serving == "neither" and "'x' did not come back" in failed.text
            assert code(ask(gateway, model="x")) == (404, "model_not_found")
            assert gateway.admin("/v1/unload_lora_adapter", json={"lora_name": "x"}).is_success
            assert "come back" not in str(gateway.model()["warnings"])


def test_a_response_is_continued_by_the_adapter_that_made_it(entry):
    def continued():
        return ask(gateway, "/v1/responses", previous_response_id="r", act="who")

    with serve(models={"m": entry}) as gateway:
        assert ask(gateway, "/v1/responses", model="sql", request_id="r").is_success
        assert continued().json()["adapter"] == "old"
        assert gateway.admin("/v1/unload_lora_adapter", json={"lora_name": "sql"}).is_success
        assert code(continued()) == (404, "model_not_found")
