"""Revoking a key works whatever else is wrong, and nothing opens the server."""

from tests import harness
from tests.faults.support import COMMAND, TARGET, ask, code, model, serve, wait_state
from tests.harness import key_file, key_of, wait_for


def status(gateway, tenant):
    return gateway.http.get("/v1/models", headers=key_of(tenant)).status_code


def test_a_changed_file_is_taken_with_no_config_and_no_reload(tmp_path):
    env = key_file(tmp_path, "old", "kept")
    with harness.serve(None, TARGET, env=env, command=COMMAND) as gateway:
        assert [status(gateway, name) for name in ("old", "kept", "new")] == [200, 200, 401]
        # As Kubernetes does it: a link to a new folder.
        (new := tmp_path / "new").mkdir()
        key_file(new, "kept", "new")
        (link := tmp_path / "link").symlink_to(new / "keys")
        link.replace(tmp_path / "keys")
        wait_for(lambda: status(gateway, "old") == 401, 10)
        assert [status(gateway, name) for name in ("kept", "new")] == [200, 200]
        (new / "keys").write_text("# kept-secret kept\n")
        wait_for(lambda: status(gateway, "kept") == 401, 10)
        assert ask(gateway).status_code == 401


def test_a_key_is_revoked_beside_a_typo_and_during_a_reload(tmp_path):
    with serve(env=key_file(tmp_path, "one", "two", "three")) as gateway:
        key_file(tmp_path, "two", "three")
        assert code(gateway.reload("models: [")) == (422, "bad_config")
        assert status(gateway, "one") == 401
        slow = {"models": {"m": model(engine={"wait_for": str(tmp_path / "never")})}}
        assert gateway.reload(slow, wait=False).status_code == 202
        wait_state(gateway, "swapping")
        key_file(tmp_path, "three")
        wait_for(lambda: status(gateway, "two") == 401, 10)
        assert status(gateway, "three") == 200


def test_a_flat_config_can_change_its_key_and_cannot_lose_it():
    with harness.serve({"model": TARGET, "api_key": "old-secret"}, command=COMMAND) as gateway:
        refused = gateway.reload({"model": TARGET})
        assert code(refused) == (422, "bad_config") and "never opens" in refused.text
        assert (ask(gateway).status_code, status(gateway, "old")) == (401, 200)
        assert gateway.reload({"model": TARGET, "api_key": "new-secret"}).is_success
        assert [status(gateway, name) for name in ("old", "new")] == [401, 200]


def test_rules_that_apply_to_nobody_are_pointed_out(tmp_path):
    with serve(env=key_file(tmp_path, "ads"), tenants={"ads": {"max_requests": 1}}) as gateway:
        key_file(tmp_path, "adz")
        wait_for(lambda: "tenants.ads applies to nobody" in gateway.log)
        report = gateway.reload({"models": {"m": model()}, "tenants": {"add": {}}}).json()
        assert report["applied"] == ["tenants"] and "tenants.add" in report["warnings"][0]
