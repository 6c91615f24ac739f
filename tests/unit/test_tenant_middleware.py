"""An engine in which a patch for tenants has failed serves one tenant, and no more."""

from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from draftgate.engine.tenants.middleware import with_visits
from draftgate.messages.tenants import APART_HEADER, TENANT_HEADER


def test_several_tenants_are_refused_where_they_could_not_be_kept_apart():
    client = TestClient(with_visits(PlainTextResponse("served"), ["tenant_requests"]))
    assert client.post("/", headers={TENANT_HEADER: "ads"}).text == "served"
    refused = client.post("/", headers={TENANT_HEADER: "ads", APART_HEADER: "all"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (501, "tenants_not_apart")
    assert "tenant_requests" in refused.text
