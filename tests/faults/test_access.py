import json
import ssl
import subprocess

import httpx
import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests import harness
from tests.faults.support import COMMAND, DRAFTERS, TARGET, ask, code, serve
from tests.harness import ADMIN_KEY, wait_for

KEY, SECOND_KEY = "first-secret", "second-secret"
CHANGE = ("PUT", "/admin/models/m/drafter")


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


@pytest.fixture(scope="module")
def gateway():
    server = {"allowed_origins": ["https://app.example"], "access_log": "json"}
    env = {"VLLM_API_KEY": "unused-secret", **harness.COLD}  # A fork would not have its arguments.
    with serve("--api-key", KEY, SECOND_KEY, server=server, drafters=DRAFTERS, env=env) as gateway:
        yield gateway


@pytest.mark.parametrize(
    ("method", "path", "statuses"),
    [
        *[("GET", path, [200] * 4) for path in ("/", "/live", "/health", "/ready", "/metrics")],
        *[("GET", path, [200] * 4) for path in ("/health_generate", "/version")],
        *[("GET", path, [401, 401, 200, 401]) for path in ("/v1/models", "/v1/models/m")],
        *[("POST", path, [401, 401, 200, 401]) for path in ("/v1/chat/completions", "/tokenize")],
        ("GET", "/admin/models", [401, 401, 200, 200]),
        (*CHANGE, [401, 401, 403, 200]),
        ("POST", "/invocations", [401, 401, 404, 401]),
    ],
)
def test_each_route_takes_its_own_key(gateway, method, path, statuses):
    body = {"drafter": "first"}
    assert statuses == [
        gateway.http.request(method, path, json=body, headers=bearer(key)).status_code
        for key in (None, KEY[:-1], KEY, ADMIN_KEY)
    ]


def test_any_of_several_keys_works_in_either_header(gateway):
    assert ask(gateway, "/v1/messages", headers={"x-api-key": SECOND_KEY}).is_success


def test_keys_and_prompts_reach_no_log_argument_or_engine(gateway):
    headers = {**bearer(KEY), "x-api-key": KEY, "X-Request-Id": "last"}
    echo = ask(gateway, f"/v1/completions?key={KEY}", headers, act="echo", prompt="private words")
    line = wait_for(lambda: [line for line in gateway.log.splitlines() if '"last"' in line])[0]
    assert json.loads(line).items() >= {"path": "/v1/completions", "status": 200}.items()
    processes = [psutil.Process(gateway.process.pid), *gateway.descendants()]
    seen = echo.text + gateway.log + str([process.cmdline() for process in processes])
    assert not [key for key in (KEY, SECOND_KEY, ADMIN_KEY, "unused-secret") if key in seen]
    assert "private words" not in gateway.log
    assert echo.json()["env"]["VLLM_NO_USAGE_STATS"] == "1"


def test_only_configured_origins_may_call(gateway):
    def from_origin(origin):
        return ask(gateway, headers={"Origin": origin, **bearer(KEY)})

    for foreign in ("https://other.example", "null", "http://["):
        assert code(from_origin(foreign)) == (403, "origin_not_allowed")
    assert from_origin(gateway.url).is_success
    allowed = from_origin("https://app.example")
    assert allowed.headers["access-control-allow-origin"] == "https://app.example"
    preflight = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert gateway.http.options("/v1/completions", headers=preflight).is_success


def test_with_no_keys_the_api_is_open_and_admin_writes_are_off():
    with serve("--root-path", "/llm", env={"DRAFTGATE_ADMIN_KEY": ""}) as gateway:
        assert ask(gateway, act="echo").json()["body"]["model"] == "m"
        assert gateway.http.get("/llm/admin/models").is_success
        for path in (CHANGE[1], f"/llm{CHANGE[1]}"):
            assert code(gateway.http.put(path, json={"drafter": "none"})) == (403, "admin_disabled")
        assert ask(gateway, headers={"Origin": "https://other.example"}).status_code == 403


def test_tls_serves_and_picks_up_a_renewed_certificate(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"

    def issue():
        request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
        files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
        subprocess.run([*request.split(), *files], check=True, capture_output=True)
        return ssl.create_default_context(cafile=certificate)

    def is_trusted(context):
        try:
            return httpx.get(f"{gateway.url}/live", verify=context, trust_env=False).is_success
        except httpx.ConnectError:
            return False

    flags = ("--ssl-keyfile", key, "--ssl-certfile", certificate, "--enable-ssl-refresh")
    with serve(*flags, verify=issue()) as gateway:
        assert gateway.url.startswith("https://")
        assert ask(gateway).is_success
        renewed = issue()
        wait_for(lambda: is_trusted(renewed))


def test_a_unix_socket_serves_and_is_removed(tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    with harness.serve(None, TARGET, "--uds", path, command=COMMAND, wait=None) as gateway:
        wait_for(lambda: "Ready" in gateway.log)
        curl = next(line for line in gateway.log.splitlines() if line.startswith("curl"))
        answer = subprocess.run(curl, shell=True, capture_output=True, check=True).stdout
        assert json.loads(answer)["model"] == TARGET
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
        assert not path.exists()


def test_no_input_to_the_gateways_own_routes_gives_a_500():
    with serve(drafters=DRAFTERS) as gateway:
        schema = schemathesis.openapi.from_url(f"{gateway.url}/openapi.json")
        cases = st.one_of(schema.as_strategy(mode) for mode in schemathesis.GenerationMode)

        @settings(max_examples=200, suppress_health_check=list(HealthCheck))
        @given(cases, st.booleans())
        def call(case, real_name):
            if real_name and "name" in (case.path_parameters or {}):
                case.path_parameters["name"] = "m"
            assert case.call(headers=bearer(ADMIN_KEY)).status_code < 500

        call()
        assert "PUT /admin/models/m/drafter" in gateway.log
