"""Faults of the host. Each returns what came of it, and raises if that is wrong."""

import contextlib
import re
import resource
import shutil
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks.soak import traps
from benchmarks.soak.outcomes import RIGHT, EngineCounters, ask, at_once, only, question
from benchmarks.soak.server import Server
from tests import harness

NO_DESCRIPTORS = "503 out_of_descriptors"
DROPPED_LINES = "draftgate_log_lines_dropped_total"


def unread_output(server: Server) -> str:
    """Requests for a long unknown path fill the pipe and the gateway's queue soonest."""
    gateway, sent = server.gateway, 0
    server.reading.clear()
    try:
        while not (dropped := gateway.metrics().get(DROPPED_LINES)):
            assert sent < 50_000, f"no line was counted as dropped in {sent:,} requests"
            for _ in range(500):
                assert gateway.http.get("/" + "x" * 300, timeout=10).status_code == 404
            sent += 500
        served = only(_crowd(server), RIGHT)
    finally:
        server.reading.set()
    harness.wait_for(lambda: gateway.http.get("/read-again") and "/read-again" in gateway.log)
    return f"{dropped:,.0f} lines dropped in {sent:,} requests, then {served}"


def tidy_up(server: Server) -> str:
    before = server.restarts()
    for folder in server.temporary.glob("draftgate-*"):
        shutil.rmtree(folder)
    # More than the gateway can have idle connections to the engine.
    served = only(_crowd(server, 96), RIGHT)
    return f"{served}; restarts: {server.restarts() - before}"


def no_descriptors(server: Server) -> str:
    """200 clients, with descriptors left for 20."""
    before, since = server.restarts(), len(server.gateway.log)
    with _limit(server, resource.RLIMIT_NOFILE, server.process.num_fds() + 20):
        tally = _crowd(server, 200)
        harness.wait_for(lambda: ask(server.gateway.http, question(0)) == RIGHT)
    assert re.search("descriptors.*(ulimit|LimitNOFILE)", server.gateway.log[since:]), "not logged"
    assert server.restarts() == before, "the engine was blamed"
    return only(tally, RIGHT, NO_DESCRIPTORS)


def no_log_folder(server: Server) -> str:
    with _unwritable(server.logs):
        server.kill_engine()
        return f"restarted, then {only(_crowd(server), RIGHT)}"


def no_temporary_folder(server: Server) -> str:
    return _blocked_restart(server, _unwritable(server.temporary), "Not a directory")


def full_disk(server: Server) -> str:
    """No file of the gateway's can grow, in the log folder or in TMPDIR."""
    return _blocked_restart(server, _limit(server, resource.RLIMIT_FSIZE, 0), "File too large")


def hang_up(server: Server) -> str:
    before = server.restarts()
    server.process.send_signal(signal.SIGHUP)
    served = only(_crowd(server), RIGHT)
    assert server.restarts() == before, "the engine was restarted"
    return served


def _blocked_restart(
    server: Server, block: contextlib.AbstractContextManager[None], cause: str
) -> str:
    gateway, since = server.gateway, len(server.gateway.log)
    with block:
        server.kill_engine()
        time.sleep(10)
        # It may find a way around.
        state, said = gateway.model()["state"], cause in gateway.log[since:]
        harness.wait_for(lambda: said or gateway.model()["state"] == "ready", 120)
    assert state != "failed", "the model was given up"
    how = "logged the cause, restarted once it was mended" if said else "restarted all the same"
    return f"{how}, then {only(_crowd(server), RIGHT)}"


def _crowd(server: Server, count: int = 16) -> EngineCounters:
    """Each on a connection of its own, and slow enough that they overlap."""
    headers = {traps.WAIT: "1", "Connection": "close"}
    limits = httpx.Limits(max_connections=None)
    url = server.gateway.url
    with httpx.Client(base_url=url, timeout=None, limits=limits, trust_env=False) as http:
        return at_once(count, lambda number: ask(http, question(number), headers))


@contextlib.contextmanager
def _limit(server: Server, kind: int, value: int) -> Iterator[None]:
    process = server.process
    soft, hard = process.rlimit(kind)
    process.rlimit(kind, (value, hard))
    try:
        yield
    finally:
        process.rlimit(kind, (soft, hard))


@contextlib.contextmanager
def _unwritable(folder: Path) -> Iterator[None]:
    """A file takes its place, since permissions would not stop root."""
    aside = folder.rename(folder.with_suffix(".aside"))
    folder.touch()
    try:
        yield
    finally:
        folder.unlink()
        aside.rename(folder)
