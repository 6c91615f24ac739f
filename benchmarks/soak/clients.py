"""Clients that ask too much. Each returns what became of it, and raises if that is wrong."""

import contextlib
import http.client
import json
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.soak import traps
from benchmarks.soak.outcomes import (
    RIGHT,
    ROUTE,
    Body,
    EngineCounters,
    ask,
    at_once,
    judge,
    only,
    question,
)
from benchmarks.soak.server import Server
from draftgate.config import schema
from draftgate.gateway.body import json_limits
from draftgate.gateway.http.listener import raise_descriptor_limit
from tests import harness

LIMITS = schema.Server()
FULL = "503 buffers_full"
UPLOADS, UPLOAD_BYTES = 24, 62_000_000
_PIECE = 2**20


def poison(server: Server) -> str:
    """Sent five times, among eleven whole answers that are under way. One of them takes 12 s."""
    client, before = server.gateway.http, server.restarts()

    def bystander(number: int) -> str:
        wait = {traps.WAIT: "1" if number else "12"}
        return ask(client, question(number, max_tokens=200), wait)

    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(at_once, 11, bystander)
        time.sleep(0.5)
        sent = [ask(client, question(0, user=traps.POISON)) for _ in range(5)]
    assert sent == ["502 engine_failed_twice", *["400 request_quarantined"] * 4], sent
    server.gateway.wait_ready()
    assert (restarts := server.restarts() - before) == 2, f"{restarts} restarts"
    return (
        f"{only(EngineCounters(sent), *sent)}; 2 restarts; beside it {only(beside.result(), RIGHT)}"
    )


def endless_headers(server: Server) -> str:
    head = f"POST {ROUTE} HTTP/1.1\r\n".encode() + b"a:b\r\n" * 800_000

    def send(_: int) -> str:
        with server.connect() as connection:
            connection.settimeout(10)
            with contextlib.suppress(ConnectionError):
                connection.sendall(head)
            reply = b""
            try:
                while data := connection.recv(_PIECE):
                    reply += data
            except ConnectionError:
                pass
            except TimeoutError:
                return "left open"
        return f"{reply[9:12].decode() or 'no answer'} and closed"

    return only(at_once(6, send), "400 and closed")


def uploads(server: Server, *, chunked: bool = False) -> str:
    members = b'"padding":"%s"' % (b"x" * UPLOAD_BYTES)

    def upload(number: int) -> str:
        # The gateway rewrites a body that names no model.
        body = question(number, model="m") if number % 2 else question(number)
        return _ask_with(server, body, members, chunked=chunked)

    tally = at_once(UPLOADS, upload)
    assert tally[RIGHT], f"none was served: {dict(tally)}"
    return only(tally, RIGHT, FULL)


def uploads_in_a_restart(server: Server) -> str:
    server.kill_engine()
    return uploads(server)


def too_many_values(server: Server, *, place: bytes) -> str:
    outcome = _ask_with(server, question(0), place % _empty_lists(18_000_000))
    assert outcome == "400 too_many_values", outcome
    return outcome


def most_values(server: Server, *, place: bytes) -> str:
    """vLLM gets this one, and may refuse it."""
    lists = _empty_lists(LIMITS.max_json_values // 2 - 100)  # Each counts as two.
    outcome = _ask_with(server, question(0), place % lists)
    assert outcome in (RIGHT, "400 400"), outcome
    return outcome.replace("400 400", "400 from vLLM")


def most_objects(server: Server) -> str:
    """Messages and unknown keys cost vLLM far more than ids do."""
    weight, room = 3 + json_limits.OBJECT + 2 * json_limits.MEMBER, LIMITS.max_json_values - 1000
    keys = b",".join(b'"%d":0' % key for key in range(room // (1 + json_limits.MEMBER)))
    tally = EngineCounters([_ask_with(server, question(0), keys)])
    for count in (room // weight, 300_000):
        body = {"messages": [{"role": "user", "content": "a"}] * count}
        error = server.gateway.http.post("/v1/chat/completions", json=body).json()["error"]
        tally[f"400 {error['code']}".replace("400 400", "400 from vLLM")] += 1
    return only(tally, RIGHT, "400 from vLLM", "400 too_many_values")


def too_many_sequences(server: Server) -> str:
    """The second asks for beams."""
    body = question(0, prompt=["abc"] * 1024, n=128, temperature=1)
    tally = EngineCounters(
        ask(server.gateway.http, body | {"use_beam_search": b}) for b in (False, True)
    )
    return only(tally, "400 too_many_sequences")


def most_sequences(server: Server) -> str:
    prompts = ["abc"] * (LIMITS.max_sequences // 128)
    with _send(server, question(0, prompt=prompts, n=128, temperature=1, max_tokens=16)):
        time.sleep(1)
    return "the sender left after 1 s"


def greedy_tenant(server: Server) -> str:
    """It fills the engine's queue, the model's and the buffers, and then loses its key."""
    gateway, key = server.gateway, "X-Api-Key: heavy-secret"
    raise_descriptor_limit()

    def refusals() -> float:
        return gateway.metrics().get("draftgate_tenant_requests_total", status=503) or 0

    with contextlib.ExitStack() as stack:
        many = question(0, prompt=["abc"] * 8, n=128, temperature=1, max_tokens=200)
        for number in range(2500):
            stack.enter_context(_send(server, many if number < 4 else question(number), key))
            time.sleep(0.002)
        refused = harness.wait_for(refusals)
        time.sleep(10)
    harness.wait_for(lambda: gateway.model()["requests_in_flight"] < 2, 60)
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: x\r\n{key}\r\nContent-Length: {UPLOAD_BYTES}\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(UPLOADS):
            (connection := stack.enter_context(server.connect())).sendall(head.encode())
            with contextlib.suppress(ConnectionError):
                for _ in range(UPLOAD_BYTES // _PIECE):
                    connection.sendall(b" " * _PIECE)
        gateway.http.headers.update(harness.key_of("bystander"))
        large = _ask_with(server, question(1), b'"padding":"%s"' % (b"x" * UPLOAD_BYTES))
        assert large == RIGHT, large
    harness.key_file(server.temporary.parent, "bystander")
    revoked = harness.key_of("heavy")
    harness.wait_for(lambda: ask(gateway.http, question(0), revoked) == "401 invalid_api_key", 10)
    return f"{refused:.0f} × 503 for the flood; the other's large upload was answered"


def unread_answers(server: Server) -> str:
    """They are read in the end, to see what became of them."""
    with contextlib.ExitStack() as stack:
        connections = []
        for number in range(UPLOADS):
            sent = _send(server, question(number), f"{traps.PAD}: {UPLOAD_BYTES}")
            connections.append(stack.enter_context(sent))
        for connection in connections:
            connection.recv(1, socket.MSG_PEEK)
        time.sleep(2)
        tally = EngineCounters(_read(c, question(number)) for number, c in enumerate(connections))
    return only(tally, RIGHT, FULL)


def upgrade(server: Server) -> str:
    """With the headers of `curl --http2`."""
    headers = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABkAAQCAAAAAAIAAAAA",
    }
    bodies = (question(number, stream=number % 2 == 1) for number in range(10))
    return only(EngineCounters(ask(server.gateway.http, body, headers) for body in bodies), RIGHT)


def _empty_lists(count: int) -> bytes:
    return b"[%s[]]" % (b"[]," * (count - 1))


def _ask_with(server: Server, body: Body, members: bytes, *, chunked: bool = False) -> str:
    """Sent a piece at a time, since large copies here would hold up the probe."""
    start = json.dumps(body).encode()[:-1] + b","

    def pieces() -> Iterator[bytes]:
        yield start
        yield from (members[at : at + _PIECE] for at in range(0, len(members), _PIECE))
        yield b"}"

    length = {} if chunked else {"Content-Length": str(len(start) + len(members) + 1)}
    return ask(server.gateway.http, body, length, pieces())


def _send(server: Server, body: Body, *headers: str) -> socket.socket:
    text = json.dumps(body)
    head = [f"POST {ROUTE} HTTP/1.1", "Host: localhost", f"Content-Length: {len(text)}", *headers]
    connection = server.connect()
    connection.sendall("\r\n".join([*head, "", text]).encode())
    return connection


def _read(connection: socket.socket, body: Body) -> str:
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        text = b"".join(piece.rstrip() for piece in iter(lambda: response.read(_PIECE), b""))
        assert not response.length, "the answer was cut short"
        return judge(body, response.status, response.headers, text.decode())
