"""Stock `vllm serve`, as a child process."""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from draftgate.host import installed
from draftgate.processes.group import ProcessGroup


@contextlib.contextmanager
def vllm_serve(
    model: str, options: dict[str, Any], env: dict[str, str], log: Path
) -> Iterator[str]:
    """The server's URL, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    group = ProcessGroup()
    try:
        (group.folder / "options.yaml").write_text(json.dumps(options))
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        command += ["--config", str(group.folder / "options.yaml")]
        env = {**os.environ, "VLLM_NO_USAGE_STATS": "1", **_named_vllm(group.folder), **env}
        group.start(command, env, log)
        url = f"http://127.0.0.1:{port}"
        deadline = time.monotonic() + 1200
        while not _is_healthy(url):
            if group.exit_status is not None or time.monotonic() > deadline:
                raise SystemExit(f"vllm serve did not start:\n{log.read_text()[-3000:]}")
            time.sleep(1)
        yield url
    finally:
        group.stop(grace=10)


def _named_vllm(folder: Path) -> dict[str, str]:
    """The community CPU build's command fails unless a distribution is named `vllm`."""
    if installed.version("vllm"):
        return {}
    version = installed.vllm_version()
    info = folder / f"vllm-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    return {"PYTHONPATH": str(folder)}


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
