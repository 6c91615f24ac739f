import contextlib
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from draftgate.config.flags.names import all_options
from tests import harness

COMMAND = (sys.executable, "-m", "tests.faults.gateway_main")
# A folder with no checkpoint in it: the check has nothing to read, and asks no hub.
TARGET = str(Path(__file__).parent)
DRAFTERS = {
    "first": {"method": "ngram", "num_speculative_tokens": 2},
    "second": {"method": "ngram", "candidate_lengths": [0, 1, 3]},
}


def model(**settings):
    """The stand-in's own options go where vLLM takes anything."""

    def tucked(section):
        if not isinstance(section, dict) or "engine" not in section:
            return section
        theirs = {key: value for key, value in section["engine"].items() if key in all_options()}
        own = {key: value for key, value in section["engine"].items() if key not in theirs}
        return {**section, "engine": theirs | ({"additional_config": own} if own else {})}

    if "drafters" in settings:
        settings["drafters"] = {name: tucked(each) for name, each in settings["drafters"].items()}
    return {"model": TARGET, **tucked(settings)}


def serve(
    *args, models=None, server=None, tenants=None, env=None, wait="ready", verify=True, **settings
):
    """A gateway before stand-in engines. `settings` are those of its one model, `m`."""
    config = {"server": server or {}, "models": models or {"m": model(**settings)}}
    config |= {"tenants": tenants} if tenants else {}
    # aiohttp reads the system's certificates on import: a third of what a stand-in's start costs.
    if "TEST_RUN_FOLDER" in os.environ:  # A benchmark's gateway must be as a user's.
        env = {"SSL_CERT_FILE": os.devnull, **(env or {})}
    return harness.serve(config, *args, env=env, wait=wait, command=COMMAND, verify=verify)


def ask(gateway, route="/v1/completions", headers=None, **body):
    return gateway.http.post(route, json=body, headers=headers)


def raw(gateway, request):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", gateway.http.base_url.port))
    connection.sendall(request)
    return connection


def post(body, missing=0, key=None):
    body, key = json.dumps(body).encode(), f"X-Api-Key: {key}\r\n".encode() if key else b""
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + key + b"Content-Length: %d\r\n\r\n"
    return head % (len(body) + missing) + body


def events(response):
    """The data of a stream's events, each of which must be whole."""
    assert response.text.endswith("\n\n")
    data = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def code(response):
    return response.status_code, response.json()["error"]["code"]


@contextlib.contextmanager
def in_flight(gateway, count=1, **body):
    """Futures of requests that the gateway has taken in."""
    before = sum(gateway.metrics().values("draftgate_requests_in_flight"))
    pool = ThreadPoolExecutor(count)
    futures = [pool.submit(ask, gateway, **body) for _ in range(count)]
    harness.wait_for(
        lambda: (
            gateway.metrics().get("draftgate_requests_in_flight") + sum(f.done() for f in futures)
            >= before + count
        )
    )
    try:
        yield futures
    finally:
        pool.shutdown(wait=False)


def wait_state(gateway, state, name="m"):
    return harness.wait_for(lambda: (view := gateway.model(name))["state"] == state and view)
