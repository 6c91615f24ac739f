"""The server under test: real vLLM, with a temporary folder and an output pipe of its own."""

import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests import harness, tiny
from tests.tiny.pairs import ONE_THREAD

DRAFTER = "ngram"
BATCH = 32


@dataclass(frozen=True)
class Server:
    gateway: harness.Gateway
    temporary: Path
    """Its TMPDIR."""
    reading: threading.Event
    """While this is clear, nothing reads its standard output and error."""

    @property
    def process(self) -> psutil.Process:
        return psutil.Process(self.gateway.process.pid)

    @property
    def logs(self) -> Path:
        return self.gateway.log_path.with_name("logs")

    def connect(self) -> socket.socket:
        """For what no HTTP client would do."""
        address = self.gateway.http.base_url
        return socket.create_connection((address.host, address.port), timeout=60)

    def restarts(self) -> int:
        return sum(self.gateway.model()["restarts"].values())

    def kill_engine(self) -> None:
        """Returns once the gateway has noticed."""
        self.gateway.engines()[0].kill()
        harness.wait_for(lambda: self.gateway.model()["state"] != "ready")


@contextlib.contextmanager
def serve(has_keys: bool) -> Iterator[Server]:
    engine = {**tiny.ENGINE, "max_num_seqs": BATCH, "middleware": ["benchmarks.soak.traps.Traps"]}
    model = {"model": str(tiny.checkpoint("target")), "drafter": DRAFTER, "engine": engine}
    paths = [harness.environment().get("PYTHONPATH"), str(harness.ROOT)]
    with tempfile.TemporaryDirectory(prefix="soak-", ignore_cleanup_errors=True) as folder:
        pipe, temporary = Path(folder, "output"), Path(folder, "tmp")
        os.mkfifo(pipe)
        temporary.mkdir()
        env = {"TMPDIR": str(temporary), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        env |= harness.key_file(Path(folder), "heavy", "bystander") if has_keys else {}
        with harness.serve(
            {"models": {"m": {**model, "env": ONE_THREAD}}},
            env=env,
            command=("sh", "-c", 'exec "$@" >"$0" 2>&1', str(pipe), *harness.COMMAND),
            wait=None,
        ) as gateway:
            server = Server(gateway, temporary, threading.Event())
            server.reading.set()
            threading.Thread(target=_copy_output, args=(pipe, server), daemon=True).start()
            gateway.connect()
            gateway.wait_ready()
            yield server


def _copy_output(pipe: Path, server: Server) -> None:
    with pipe.open("rb", 0) as output, server.gateway.log_path.open("ab", 0) as log:
        while server.reading.wait() and (data := output.read(2**16)):
            log.write(data)
