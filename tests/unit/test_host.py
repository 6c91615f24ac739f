import logging
import socket
from types import SimpleNamespace

import pytest

from draftgate.config.keys import load_keys
from draftgate.config.vllm import versions
from draftgate.engine import cpu
from draftgate.gateway import run
from draftgate.processes import log_files
from draftgate.supervisor.engine.watchdog import Watchdog


@pytest.mark.parametrize(
    ("moving", "holding", "cpu_share", "stalls_at"),
    [(False, True, 0, 60), (False, True, 1, 300), (True, True, 0, None), (False, False, 0, None)],
    ids=["frozen", "spinning", "slow", "idle"],
)
def test_the_watchdog_gives_a_computing_engine_longer(moving, holding, cpu_share, stalls_at):
    now = 0
    watchdog = Watchdog(60, lambda: now * cpu_share)
    while now < 1000 and not watchdog.stalled(now, moving * (now // 50), holding):
        now += 1
    assert now == (stalls_at or 1000)


def test_the_watchdog_adds_up_the_waits_of_clients_that_give_up():
    watchdog = Watchdog(60, lambda: 0)
    waiting = (now for now in range(1000) if watchdog.stalled(now, 0, 0 < now % 100 <= 20))
    assert next(waiting) == 220


def test_an_old_error_in_the_log_is_not_blamed_for_a_crash(tmp_path):
    log = tmp_path / "log"
    log.write_text("ValueError: prompt too long\n")
    healthy = log_files.size(log)
    log.write_text(log.read_text() + "vllm.EngineDeadError: See stack trace\nKeyError: later\n")
    assert log_files.root_cause(log, 0) == "ValueError: prompt too long"
    assert log_files.root_cause(log, healthy) is None


def test_cpu_defaults_give_way_to_the_users_settings():
    environ = {}
    assert cpu.apply_defaults({}, environ, 1)["distributed_executor_backend"] == "uni"
    assert environ["VLLM_CPU_OMP_THREADS_BIND"] == "nobind"

    own = {"tensor_parallel_size": 2, "dtype": "half", "optimization_level": 2}
    environ = {"VLLM_CPU_KVCACHE_SPACE": "1"}
    assert cpu.apply_defaults(own, environ, 1) == own
    assert environ == {"VLLM_CPU_KVCACHE_SPACE": "1"}


@pytest.mark.parametrize(
    ("options", "compiles"),
    [
        ({}, False),
        ({"enforce_eager": "true"}, False),
        ({"enforce_eager": False}, True),
        ({"enforce_eager": "false"}, True),
        ({"optimization_level": 2}, True),
        ({"compilation_config": {"mode": 3}}, True),
    ],
)
def test_on_a_cpu_torch_compiles_only_for_a_user_who_asks(options, compiles):
    environ = {}
    cpu.apply_defaults(options, environ, 1)
    assert environ.get("TORCHDYNAMO_DISABLE") == (None if compiles else "1")


@pytest.mark.parametrize(
    ("version", "supported"),
    [
        ("0.32.0+cpu", 1),
        ("0.35.1rc1+rocm101", 1),
        ("0.31.9", 0),
        ("0.34.0", 0),
        ("0.36.0", 1),
        ("0.37.0", 0),
        ("dev", 0),
    ],
)
def test_only_a_vllm_that_is_not_supported_gets_a_warning(version, supported):
    assert (versions.warning(version) is None) == supported


@pytest.mark.parametrize(
    ("host", "keys", "warned"), [("0.0.0.0", [], 1), ("0.0.0.0", ["k"], 0), ("127.0.0.1", [], 0)]
)
def test_listening_beyond_loopback_with_no_key_warns(caplog, host, keys, warned):
    sock = SimpleNamespace(family=socket.AF_INET, getsockname=lambda: (host, 8000))
    with caplog.at_level(logging.WARNING):
        run._announce(sock, "", load_keys(keys, {}))
    assert ("no API key" in caplog.text) == warned
