"""Runs a job against `draftgate serve`, started for it as a child process."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from draftgate.config.schema import Config, Server
from draftgate.supervisor.child import GatewayProcess
from draftgate.tuning.arms import only_model
from draftgate.workloads.client import Client, connect

Result = TypeVar("Result")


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
