"""What requests that wait for a restart cost the gateway: `python -m benchmarks.held`."""

import contextlib
import tempfile
import time
from pathlib import Path

import psutil

from draftgate.gateway.http.listener import raise_descriptor_limit
from tests.faults.support import post, raw, serve
from tests.harness import wait_for

HELD, SECONDS = 2000, 4


def share_of_a_core(process: psutil.Process) -> float:
    before, began = sum(process.cpu_times()[:2]), time.monotonic()
    time.sleep(SECONDS)
    return (sum(process.cpu_times()[:2]) - before) / (time.monotonic() - began)


def main() -> None:
    raise_descriptor_limit()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (loaded := folder / "loaded").touch()
        gateway = stack.enter_context(serve(engine={"wait_for": str(loaded)}))
        process = psutil.Process(gateway.process.pid)
        # The suspect, which goes first after the restart.
        stack.enter_context(raw(gateway, post({"until": str(folder / "never")})))
        wait_for(lambda: gateway.metrics().get("vllm:num_requests_running"))
        loaded.unlink()
        gateway.engines()[0].kill()
        wait_for(lambda: gateway.model()["state"] == "restarting")
        for number in range(HELD):
            stack.enter_context(raw(gateway, post({"user": number})))
        wait_for(lambda: gateway.model()["requests_in_flight"] > HELD)
        print(f"{HELD} held in a restart: {share_of_a_core(process):.1%} of a core")
        loaded.touch()
        wait_for(lambda: gateway.model()["state"] == "ready")
        print(f"{HELD} held behind a suspect: {share_of_a_core(process):.1%} of a core")
        assert gateway.model()["requests_in_flight"] > HELD


if __name__ == "__main__":
    main()
