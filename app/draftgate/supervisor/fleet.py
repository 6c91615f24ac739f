"""All the models of a server: checked, started, watched and stopped together."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from draftgate.config.nodes import nodes_of
from draftgate.config.schema import Config, Model
from draftgate.drafters.devices import default_gpus
from draftgate.drafters.resolved import ResolvedModel, resolve_config
from draftgate.errors import DraftgateError
from draftgate.supervisor.admission import admit, require_devices
from draftgate.supervisor.leader import Leader
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.reporter import Reporter
from draftgate.supervisor.starter import Policy, Starter, StartError

log = logging.getLogger(__name__)

_TICK = 0.2


class Fleet:
    def __init__(self, config: Config, policy: Policy, *, skip_check: bool = False) -> None:
        self.config, self.skip_check = config, skip_check
        self.started = False
        """Whether every model has started or been given up."""
        self.draining = False
        self._starter = Starter.for_config(config, policy)
        if nodes := nodes_of(config):
            self._starter.leader = Leader(next(iter(config.models)), nodes, policy.node_silence)
        self.models: dict[str, Supervisor] = {}
        self.reporters: dict[str, Reporter] = {}
        self.by_served_name: dict[str, Supervisor] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._leaving: set[str] = set()
        self._is_reloading = False
        self._reported: dict[str, StartError] = {}
        for name, model in config.models.items():
            self._enlist(name, model)

    async def run(self, on_started: Callable[[], None]) -> None:
        """Until cancelled. Raises when the check fails, or when no model is left."""
        async with contextlib.AsyncExitStack() as stack:
            if leader := self._starter.leader:
                (only,) = self.models.values()
                await stack.enter_async_context(leader.listening(only.gate))
            await self._run(on_started)

    async def _run(self, on_started: Callable[[], None]) -> None:
        require_devices()
        # Only now: the hub may be slow, and the gateway answers meanwhile.
        resolved = await asyncio.to_thread(resolve_config, self.config)
        self.config = resolved.config
        admit(resolved, skip_check=self.skip_check)
        for name, supervisor in self.models.items():
            self._tasks[name] = asyncio.create_task(supervisor.run(resolved.models[name]))
        try:
            while True:
                await asyncio.sleep(_TICK)
                for task in self._tasks.values():
                    if task.done():
                        task.result()
                if leader := self._starter.leader:
                    self._heed(leader)
                if not self._is_reloading:
                    self._report_failures()
                for reporter in self.reporters.values():
                    reporter.tick(time.monotonic())
                if not self.started and all(m.state != "starting" for m in self.models.values()):
                    self.started = True
                    on_started()
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _heed(self, leader: Leader) -> None:
        leader.require_group()
        (only,) = self.models.values()
        if leader.is_being_left and only.restart_gently():
            log.info("%s: a node is stopping, so requests are held until it is back", only.name)

    def index_names(self) -> None:
        self.by_served_name = {
            served: supervisor
            for name, supervisor in self.models.items()
            if name not in self._leaving
            for served in (name, *supervisor.model.aliases, *supervisor.adapter_names)
        }

    def gpus(self) -> dict[str, tuple[int, ...]]:
        """By model, those that it was given or took by default."""
        return {
            name: gpus
            for name, supervisor in self.models.items()
            if name in self._starter.devices
            and (gpus := self._starter.devices[name] or default_gpus(supervisor.model))
        }

    @contextlib.contextmanager
    def reloading(self, engines: int) -> Iterator[None]:
        """Meanwhile the server goes on even with no model that serves."""
        self._is_reloading, self._starter.engines = True, engines
        try:
            yield
        finally:
            self._is_reloading = False

    def settle(self, server: Mapping[str, Any]) -> None:
        """Makes `config` and the names say what is served, with these settings of the server."""
        models = {name: supervisor.model for name, supervisor in self.models.items()}
        settings = self.config.server.model_copy(update=server)
        self.config = self.config.model_copy(update={"server": settings, "models": models})
        self.index_names()

    async def add(self, resolved: ResolvedModel, gpus: tuple[int, ...] | None) -> StartError | None:
        """Returns once it serves. One that does not start is taken off again."""
        supervisor = self._enlist(resolved.name, resolved.model)
        self._starter.assign(resolved.name, gpus)
        self._tasks[resolved.name] = asyncio.create_task(supervisor.run(resolved))
        while supervisor.state == "starting":
            await asyncio.sleep(0.05)
        if supervisor.state != "failed":
            return None
        await self.remove(resolved.name)
        return supervisor.last_error

    async def remove(self, name: str) -> None:
        """Its requests in flight get drain_timeout."""
        supervisor = self.models[name]
        self._leaving.add(name)
        self.index_names()
        supervisor.shut()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(supervisor.gate.drained(), supervisor.model.drain_timeout)
        supervisor.shut(at_once=True)
        (task := self._tasks.pop(name)).cancel()
        await asyncio.wait([task])
        await supervisor.retire()
        del self.models[name], self.reporters[name]
        self._leaving.remove(name)

    def _enlist(self, name: str, model: Model) -> Supervisor:
        settings = self.config.server
        supervisor = Supervisor(name, model, self._starter, settings.metrics_window)
        self.models[name] = supervisor
        self.reporters[name] = Reporter(supervisor, settings.log_interval, time.monotonic())
        self.index_names()
        return supervisor

    async def refresh(self, patience: float) -> None:
        """Bring the counts up to date, as far as the engines answer in time."""
        engines = filter(None, (supervisor.engine for supervisor in self.models.values()))
        await asyncio.gather(*(engine.stats.refresh(patience) for engine in engines))

    async def drain(self) -> None:
        self.draining = True
        for supervisor in self.models.values():
            supervisor.shut()
        for supervisor in list(self.models.values()):
            await supervisor.gate.drained()

    async def stop(self) -> None:
        """End the requests that remain, then the engines."""
        self._end_requests()
        await self.drain()
        await self._starter.stop_all()

    def kill(self) -> None:
        self._end_requests()
        self._starter.kill_all()

    def _end_requests(self) -> None:
        self.draining = True
        for supervisor in self.models.values():
            supervisor.shut(at_once=True)

    def _report_failures(self) -> None:
        failed = {
            name: supervisor.last_error
            for name, supervisor in self.models.items()
            if supervisor.state == "failed" and supervisor.last_error
        }
        mistyped = not self.started and any(error.exit_status == 2 for error in failed.values())
        if mistyped or len(failed) == len(self.models):
            lines = (f"{name} could not be started: {error}" for name, error in failed.items())
            fatal = DraftgateError("\n".join(lines) or "no model is left after the reload")
            fatal.exit_status = 2 if mistyped else 1
            raise fatal
        for name, error in failed.items():
            if self._reported.get(name) is not error:
                log.error("%s could not be started, the other models go on: %s", name, error)
        self._reported = failed
