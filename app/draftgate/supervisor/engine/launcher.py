"""Starts and stops the engines of all models, and knows which are alive."""

import asyncio
import contextlib
import logging
import os
from typing import Any

from draftgate.config.nodes import nodes_in
from draftgate.config.schema import Config, Model
from draftgate.drafters.resolved import ResolvedModel
from draftgate.processes import log_files
from draftgate.processes.output import Echo, EngineOutput, echo_is_wanted
from draftgate.supervisor.adapters import Adapters
from draftgate.supervisor.choice import Choice
from draftgate.supervisor.engine import diagnosis, startup
from draftgate.supervisor.engine.diagnosis import StartError
from draftgate.supervisor.engine.gpus import GpuAllocator
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.nodes.peers import Peers
from draftgate.supervisor.policy import Policy

log = logging.getLogger(__name__)


class Launcher:
    def __init__(self, config: Config, policy: Policy, gpus: GpuAllocator, peers: Peers) -> None:
        self.settings, self.gpus = config.server, gpus
        self._policy, self._peers = policy, peers
        self._log_folder = log_files.log_folder(self.settings.log_dir)
        self._echoes = echo_is_wanted(self.settings.engine_log)
        self._cpu_share = len(config.models)
        self._live: dict[EngineProcess, str] = {}
        """Each with its model."""

    def share_cores(self, engines: int) -> None:
        """On a CPU, each engine that starts from now on takes its share of them."""
        self._cpu_share = engines

    async def start(
        self, resolved: ResolvedModel, choice: Choice, adapters: Adapters
    ) -> tuple[EngineProcess, tuple[str, ...]]:
        """An engine that is ready to serve, and the warnings of its start. Raises StartError."""
        name, model = resolved.name, resolved.model
        async with self.gpus.turn(self._options(name, choice), {**os.environ, **choice.plan.env}):
            if fault := await self._peers.gather(model, choice):
                raise StartError(fault, None)
            engine = await self.launch(name, model, choice)
            self._peers.begin(engine, choice)
            try:
                return engine, await startup.wait_until_ready(engine, name, model, choice, adapters)
            except asyncio.CancelledError:
                engine.kill()  # Its model is being removed, or the server is ending.
                raise
            except StartError as error:
                fault = engine.with_hosts_part(error.fault)
                await self.stop(engine, gently=False)
                raise StartError(fault, engine.log) from error
            except OSError as error:
                await self.stop(engine, gently=False)
                raise StartError(diagnosis.not_launched(error), None) from error

    async def launch(self, name: str, model: Model, choice: Choice) -> EngineProcess:
        """Only the process: nothing waits for it to load."""
        engine, file = None, log_files.new_log_if_possible(self._log_folder, name)
        try:
            echo = Echo(name) if self._echoes else None
            output = EngineOutput(file, echo, self.settings.max_log_bytes)
            engine = EngineProcess(choice.drafter, file, output)
            self._live[engine] = name
            engine.launch(
                self._policy.command,
                choice.plan.env,
                place=f"models.{name}",
                model=model.model,
                served_names=(name, *model.aliases),
                options=self._options(name, choice),
                drafter=choice.drafter,
                speculation=choice.plan.speculation,
                per_request_length=model.per_request_length,
                metrics_window=self.settings.metrics_window,
                cpu_share=self._cpu_share,
            )
        except OSError as error:
            if engine:
                await self.stop(engine, gently=False)
            if file and not log_files.size(file):
                with contextlib.suppress(OSError):
                    file.unlink()  # Or each try would leave an empty one.
            raise StartError(diagnosis.not_launched(error), None) from error
        log.info(
            "%s: loading with drafter %s. Engine log: %s", name, choice.drafter, file or "none"
        )
        return engine

    async def stop(self, engine: EngineProcess, *, gently: bool) -> None:
        self._peers.end(engine)
        # Even a broken engine gets a moment, in which vLLM frees its shared memory.
        await engine.stop(self._policy.stop_grace / (1 if gently else 4))
        self._live.pop(engine, None)

    async def stop_all(self, model: str | None = None) -> None:
        live = [engine for engine, name in self._live.items() if model in (None, name)]
        await asyncio.gather(*(self.stop(engine, gently=True) for engine in live))

    def kill_all(self) -> None:
        for engine in self._live:
            engine.kill()

    def _options(self, name: str, choice: Choice) -> dict[str, Any]:
        options = dict(choice.plan.engine)
        if devices := self.gpus.assigned(name):
            options["device_ids"] = list(devices)
        return options | nodes.engine_options if (nodes := nodes_in(options)) else options
