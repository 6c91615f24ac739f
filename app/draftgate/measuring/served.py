"""Runs a job against a whole `draftgate serve`, started for it as a child process."""

import asyncio
import re
import secrets
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import quote

import httpx

from draftgate.config.dump import to_yaml
from draftgate.config.schema import Config, Model, Server, only_model
from draftgate.drafters.revisions.folder import RevisionFolder
from draftgate.errors import DraftgateError
from draftgate.host import installed
from draftgate.measuring.client import Client, connect
from draftgate.processes.environment import for_child
from draftgate.processes.group import ProcessGroup

_LISTENING = re.compile(r"Listening on (http://\S+)")
_LAST_WORDS = re.compile(r"^draftgate: (.*)", re.MULTILINE | re.DOTALL)

Result = TypeVar("Result")


class GatewayProcess:
    """Serves `config` on a free loopback port, with an admin key and no API key."""

    def __init__(self, config: Config, log_path: Path) -> None:
        logs = {"access_log": "off", "engine_log": "file", "log_dir": config.server.log_dir}
        server = Server.model_validate({"port": 0, "shutdown_timeout": 0, **logs})
        models = {name: _without_learning(model) for name, model in config.models.items()}
        self._config = config.model_copy(update={"server": server, "models": models})
        self._log = log_path
        self.admin_key = secrets.token_urlsafe()
        self.url = ""

    def __enter__(self) -> Self:
        installed.require_vllm()
        self._group = ProcessGroup()
        try:
            self._start()
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._group.stop(grace=20)

    def _start(self) -> None:
        file = self._group.folder / "config.yaml"
        file.write_text(to_yaml(self._config), encoding="utf-8")
        env = {k: v for k, v in for_child({}).items() if not k.startswith("DRAFTGATE_SERVER_")}
        command = [sys.executable, "-P", "-m", "draftgate", "serve", "--config", str(file)]
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._log.write_bytes(b"")
        self._group.start(
            command,
            env | {"DRAFTGATE_ADMIN_KEY": self.admin_key},
            self._log,
        )

    def _wait_until_ready(self) -> None:
        """The child's `start_timeout` bounds this."""
        with httpx.Client(trust_env=False) as client:
            while (status := self._group.exit_status) is None:
                time.sleep(0.2)
                if listening := _LISTENING.search(self._read_log()):
                    self.url = listening[1]
                    try:
                        if client.get(f"{self.url}/ready").is_success:
                            return
                    except httpx.TransportError:
                        continue
        last_words = _LAST_WORDS.search(self._read_log())
        error = DraftgateError(
            last_words[1].strip() if last_words else f"the server ended. Its log: {self._log}"
        )
        error.exit_status = 2 if status == 2 else 1
        raise error

    def _read_log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")


def _without_learning(model: Model) -> Model:
    """Our own requests are no traffic to learn from or to judge by. The kept revision serves."""
    drafters = dict(model.drafters)
    for name, drafter in model.drafters.items():
        if drafter.updates:
            kept = RevisionFolder(drafter.updates).kept()
            own = {"model": str(kept)} if kept else {}
            drafters[name] = drafter.model_copy(update=own | {"updates": None})
    return model.model_copy(update={"capture": None, "drafters": drafters})


def log_path(folder: Path, drafter: str) -> Path:
    return folder / f"{quote(drafter, safe='')[:200]}.log"


def served(config: Config, logs: Path, job: Callable[[Client], Awaitable[Result]]) -> Result:
    name, model = only_model(config)
    server = Server(log_dir=config.server.log_dir or str(logs.absolute()))
    config = config.model_copy(update={"server": server})
    with GatewayProcess(config, log_path(logs, model.drafter)) as gateway:

        async def run() -> Result:
            async with connect(gateway.url, gateway.admin_key, name) as client:
                return await job(client)

        return asyncio.run(run())
