import json
import signal
import time
from pathlib import Path

import pytest

from tests.faults.support import ask, code, events, in_flight, serve
from tests.harness import is_alive, wait_for

STUBBORN = {"child": True, "ignore_term": True}


def traces(gateway):
    """A check that the gateway's processes and sockets, as they are now, have gone."""
    processes = gateway.descendants()
    folder = Path(gateway.engines()[0].cmdline()[-1]).parent
    assert (folder / "engine.sock").exists()
    assert folder.stat().st_mode & 0o777 == 0o700
    return lambda: not folder.exists() and not any(map(is_alive, processes))


def test_sigterm_lets_streams_finish_and_leaves_nothing():
    with serve(engine=STUBBORN) as gateway:
        gone = traces(gateway)
        with in_flight(gateway, 8, stream=True, max_tokens=40, delay=0.05) as streams:
            gateway.process.terminate()
            wait_for(lambda: gateway.http.get("/ready").status_code == 503)
            assert code(ask(gateway)) == (503, "shutting_down")
            assert [len(events(stream.result())) for stream in streams] == [41] * 8
        assert gateway.process.wait(30) == 0
        assert gone()


def test_sigterm_waits_for_a_slow_reader_of_a_finished_answer():
    with serve() as gateway:
        body = {"act": "echo", "prompt": "x" * 2**24}
        with gateway.http.stream("POST", "/v1/completions", json=body) as response:
            gateway.process.terminate()
            time.sleep(2)
            assert json.loads(response.read())["body"]["prompt"] == body["prompt"]
        assert gateway.process.wait(30) == 0


@pytest.mark.parametrize(("grace", "signals"), [(0.3, 1), (600, 2)])
def test_the_end_of_the_grace_period_or_a_second_signal_cuts_streams_with_an_error(grace, signals):
    with serve(engine=STUBBORN, server={"shutdown_timeout": grace}) as gateway:
        gone = traces(gateway)
        with in_flight(gateway, stream=True, act="hang_midway") as [stream]:
            wait_for(lambda: gateway.metrics().get("draftgate_output_tokens_total"))
            for _ in range(signals):
                gateway.process.send_signal(signal.SIGINT)
                wait_for(lambda: "Stopping" in gateway.log)
            assert events(stream.result())[-2]["error"]["code"] == "shutting_down"
        assert gateway.process.wait(30) == 0
        assert gone()


def test_a_killed_gateway_takes_even_a_frozen_engine_with_it():
    with serve(engine=STUBBORN) as gateway:
        gone = traces(gateway)
        gateway.engines()[0].send_signal(signal.SIGSTOP)
        gateway.process.kill()
        assert wait_for(gone)


def test_a_killed_engine_leaves_no_child():
    with serve(engine=STUBBORN) as gateway:
        gone = traces(gateway)
        gateway.engines()[0].kill()
        assert ask(gateway).is_success
        assert gone()


def test_sigterm_while_loading_stops_the_engine():
    with serve(engine={"load_seconds": 600}, wait="listening") as gateway:
        [engine] = wait_for(gateway.engines)
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
        assert not is_alive(engine)
        assert "Traceback" not in gateway.log
