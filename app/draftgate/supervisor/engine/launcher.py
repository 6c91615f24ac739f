"""Starts and stops the engines of all models, and knows which are alive."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from draftgate.config.schema import OFF, Config
from draftgate.processes import log_files
from draftgate.processes.output import Echo, EngineOutput, echo_is_wanted
from draftgate.supervisor.engine import diagnosis, inputs, startup
from draftgate.supervisor.engine.diagnosis import StartError
from draftgate.supervisor.engine.gpus import GpuAllocator
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.kept import copies
from draftgate.supervisor.kept.copies import Copy, LocalFile
from draftgate.supervisor.kept.state import KeptState
from draftgate.supervisor.nodes.peers import Peers
from draftgate.supervisor.policy import Policy
from draftgate.supervisor.setup import Choice, Setup, relearned

log = logging.getLogger(__name__)


class Started(NamedTuple):
    engine: EngineProcess
    setup: Setup
    warnings: tuple[str, ...]


class Launcher:
    def __init__(self, config: Config, policy: Policy, gpus: GpuAllocator, peers: Peers) -> None:
        self.settings, self._gpus = config.server, gpus
        self._policy, self._peers = policy, peers
        log_dir = self.settings.log_dir
        self._log_folder = None if log_dir == OFF else log_files.log_folder(log_dir)
        self._echoes = echo_is_wanted(self.settings.engine_log)
        self._cpu_share = len(config.models)
        self._live: dict[EngineProcess, object] = {}
        """Each with its owner."""

    def share_cores(self, engines: int) -> None:
        """On a CPU, each engine that starts from now on takes its share of them."""
        self._cpu_share = engines

    async def start(
        self, owner: object, setup: Setup, loaded: Mapping[str, LocalFile], kept: KeptState
    ) -> Started:
        """An engine that is ready to serve. Raises StartError.

        `loaded` are the files of the owner's last engine.
        """
        try:
            started = await self._start(owner, setup, loaded, kept)
        except StartError:
            if better := await asyncio.to_thread(relearned, setup):
                return await self._start(owner, better, loaded, kept)
            raise
        if not (better := await asyncio.to_thread(relearned, started.setup)):
            return started
        log.info("%s: starting again, now that its checkpoints can be read", setup.resolved.name)
        await self.stop(started.engine, gently=True)
        return await self._start(owner, better, loaded, kept)

    async def _start(
        self, owner: object, setup: Setup, loaded: Mapping[str, LocalFile], kept: KeptState
    ) -> Started:
        model, choice = setup.resolved.model, setup.choice
        async with self._gpus.turn(setup):
            if fault := await self._peers.gather(model, choice):
                raise StartError(fault, None)
            paths = await asyncio.to_thread(inputs.paths, model, choice.plan)
            files, needed = await asyncio.to_thread(
                copies.choose, paths, setup.files or loaded, afresh=setup.files is None
            )
            setup = replace(setup, files=files)
            engine = await self.launch(owner, setup, needed)
            self._peers.begin(engine, choice)
            # A copy here would be of no use to the other hosts.
            room = 0 if setup.spans_hosts else self.settings.max_rollback_bytes
            copying = asyncio.create_task(asyncio.to_thread(copies.with_copies, files, room))
            try:
                warnings = await startup.wait_until_ready(engine, setup, kept)
                return Started(engine, replace(setup, files=await copying), warnings)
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

    async def launch(
        self, owner: object, setup: Setup, needed: Mapping[str, Copy]
    ) -> EngineProcess:
        """Only the process: nothing waits for it to load. `needed` stand in for their paths."""
        name, model, drafter = setup.resolved.name, setup.resolved.model, setup.choice.drafter
        engine, file = (
            None,
            self._log_folder and log_files.new_log_if_possible(self._log_folder, name),
        )
        try:
            echo = Echo(name) if self._echoes else None
            output = EngineOutput(file, echo, self.settings.max_log_bytes)
            engine = EngineProcess(name, drafter, file, output)
            self._live[engine] = owner
            moved = {}
            for number, (path, copy) in enumerate(needed.items()):
                log.warning("%s: %s has changed, so the copy that served is loaded", name, path)
                moved[path] = await asyncio.to_thread(copy.unpack, engine.folder / f"copy-{number}")
            plan = inputs.relocated(setup.choice.plan, moved)
            engine.launch(
                self._policy.command,
                plan.env,
                place=f"models.{name}",
                model=moved.get(model.model, model.model),
                name=name,
                options=replace(setup, choice=Choice(drafter, plan)).options,
                drafter=drafter,
                speculation=plan.speculation,
                per_request_length=model.per_request_length,
                max_stored_bytes=model.max_stored_bytes,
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
        log.info("%s: loading with drafter %s. Engine log: %s", name, drafter, file or "none")
        return engine

    async def stop(self, engine: EngineProcess, *, gently: bool) -> None:
        self._peers.end(engine)
        # Even a broken engine gets a moment, in which vLLM frees its shared memory.
        await engine.stop(self._policy.stop_grace / (1 if gently else 4))
        self._live.pop(engine, None)

    async def stop_all(self, owner: object = None) -> None:
        live = [engine for engine, whose in self._live.items() if owner in (None, whose)]
        await asyncio.gather(*(self.stop(engine, gently=True) for engine in live))

    def kill_all(self) -> None:
        for engine in self._live:
            engine.kill()
