"""All the models of a server: checked, started, watched and stopped together."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from draftgate.config.nodes import nodes_of
from draftgate.config.schema import Config, Model
from draftgate.drafters.blocking import admit, require_devices
from draftgate.drafters.resolved import ResolvedModel, resolve_config
from draftgate.errors import DraftgateError
from draftgate.supervisor.commands import Swap
from draftgate.supervisor.counts import Reporter
from draftgate.supervisor.engine.diagnosis import StartError
from draftgate.supervisor.engine.gpus import GpuAllocator, Gpus
from draftgate.supervisor.engine.launcher import Launcher
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.nodes.leader import Leader
from draftgate.supervisor.nodes.peers import Activity, Peers
from draftgate.supervisor.policy import Policy
from draftgate.supervisor.restarts import RestartPolicy
from draftgate.waiting import Notifier

log = logging.getLogger(__name__)

_REPORT_SECONDS = 0.5


class Fleet:
    def __init__(self, config: Config, policy: Policy, *, skip_check: bool) -> None:
        self.config, self.skip_check = config, skip_check
        self.started = False
        """Whether every model has started or been given up."""
        self.draining = False
        self._policy, self._news = policy, Notifier()
        self.gpus, self.peers = GpuAllocator(config), Peers()
        if nodes := nodes_of(config):
            self.peers = Leader(next(iter(config.models)), nodes, policy.node_silence, self._news)
        self._launcher = Launcher(config, policy, self.gpus, self.peers)
        self.models: dict[str, Supervisor] = {}
        self.reporters: dict[str, Reporter] = {}
        self.by_served_name: dict[str, Supervisor] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._leaving: set[str] = set()
        self._is_reloading = False
        self._reported: dict[str, StartError] = {}
        for name, model in config.models.items():
            self._register(name, model)

    async def run(self, on_started: Callable[[], None]) -> None:
        """Until cancelled. Raises when the check fails, or when no model is left."""
        async with self.peers.listening(self._activity):
            require_devices()
            # Only now: the hub may be slow, and the gateway answers meanwhile.
            resolved = await asyncio.to_thread(resolve_config, self.config)
            self.config = resolved.config
            admit(resolved, skip_check=self.skip_check)
            for each in resolved.models.values():
                self._run_model(each)
            try:
                while True:
                    self._review(on_started)
                    await self._news.changed(_REPORT_SECONDS)
            finally:
                for task in self._tasks.values():
                    task.cancel()
                await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def until_started(self) -> None:
        await self._news.until(lambda: self.started)

    def _run_model(self, resolved: ResolvedModel) -> None:
        task = asyncio.create_task(self.models[resolved.name].run(resolved))
        task.add_done_callback(lambda _: self._news.notify())
        self._tasks[resolved.name] = task

    def _review(self, on_started: Callable[[], None]) -> None:
        """After any change of a model or a node, and whenever the log's figures may be due."""
        for task in self._tasks.values():
            if task.done():
                task.result()
        self._check_nodes()
        if not self._is_reloading:
            self._report_failures()
        for name, reporter in self.reporters.items():
            reporter.tick(time.monotonic(), self.models[name].status.warnings)
        if not self.started and all(m.status.state != "starting" for m in self.models.values()):
            self.started = True
            self._news.notify()
            on_started()

    def _activity(self) -> Activity:
        gates = [supervisor.gate for supervisor in self.models.values()]
        return Activity(any(gate.is_open for gate in gates), any(gate.in_use() for gate in gates))

    def _check_nodes(self) -> None:
        self.peers.require_group()
        for supervisor in self.models.values() if self.peers.is_being_left else ():
            if (
                supervisor.is_settled
                and supervisor.gate.is_open
                and (now := supervisor.status.choice)
            ):
                log.info(
                    "%s: a node is stopping, so requests are held until it is back", supervisor.name
                )
                supervisor.send(Swap(now.drafter, now, selects=False))

    def index_names(self) -> None:
        self.by_served_name = {
            served: supervisor
            for name, supervisor in self.models.items()
            if name not in self._leaving
            for served in (name, *supervisor.model.aliases, *supervisor.adapter_names)
        }

    def held_gpus(self) -> dict[str, tuple[int, ...]]:
        held = {name: self.gpus.held(name, each.model) for name, each in self.models.items()}
        return {name: gpus for name, gpus in held.items() if gpus}

    @contextlib.contextmanager
    def reloading(self, engines: int) -> Iterator[None]:
        """Meanwhile the server goes on even with no model that serves."""
        self._is_reloading = True
        self._launcher.share_cores(engines)
        try:
            yield
        finally:
            self._is_reloading = False
            self._news.notify()

    def settle(self, server: Mapping[str, Any]) -> None:
        """Makes `config` and the names say what is served, with these settings of the server."""
        models = {name: supervisor.model for name, supervisor in self.models.items()}
        settings = self.config.server.model_copy(update=server)
        self.config = self.config.model_copy(update={"server": settings, "models": models})
        self.index_names()

    async def add(self, resolved: ResolvedModel, gpus: Gpus) -> StartError | None:
        """Returns once it serves. One that does not start is taken off again."""
        supervisor = self._register(resolved.name, resolved.model)
        self.gpus.assign(resolved.name, gpus)
        self._run_model(resolved)
        await self._news.until(lambda: supervisor.status.state != "starting")
        if supervisor.status.state != "failed":
            return None
        await self.remove(resolved.name)
        return supervisor.status.last_error

    async def remove(self, name: str) -> None:
        """Its requests in flight get drain_timeout."""
        supervisor = self.models[name]
        self._leaving.add(name)
        self.index_names()
        supervisor.gate.shut()
        await supervisor.gate.drained(supervisor.model.drain_timeout)
        supervisor.gate.shut(at_once=True)
        (task := self._tasks.pop(name)).cancel()
        await asyncio.wait([task])
        await supervisor.gate.drained()
        await self._launcher.stop_all(name)
        del self.models[name], self.reporters[name]
        self._leaving.remove(name)

    def _register(self, name: str, model: Model) -> Supervisor:
        interval = self.config.server.log_interval
        supervisor = Supervisor(
            name, model, self._launcher, RestartPolicy(self._policy), self._news
        )
        self.models[name] = supervisor
        self.reporters[name] = Reporter(name, supervisor.ledger, interval, time.monotonic())
        self.index_names()
        return supervisor

    async def refresh(self, patience: float) -> None:
        """Bring the counts up to date, as far as the engines answer in time."""
        engines = filter(None, (supervisor.status.engine for supervisor in self.models.values()))
        await asyncio.gather(*(engine.client.stats.refresh(patience) for engine in engines))

    async def drain(self) -> None:
        self.draining = True
        for supervisor in self.models.values():
            supervisor.gate.shut()
        for supervisor in list(self.models.values()):
            await supervisor.gate.drained()

    async def stop(self) -> None:
        """End the requests that remain, then the engines."""
        self._end_requests()
        await self.drain()
        await self._launcher.stop_all()

    def kill(self) -> None:
        self._end_requests()
        self._launcher.kill_all()

    def _end_requests(self) -> None:
        self.draining = True
        for supervisor in self.models.values():
            supervisor.gate.shut(at_once=True)

    def _report_failures(self) -> None:
        failed = {
            name: error
            for name, supervisor in self.models.items()
            if supervisor.status.state == "failed" and (error := supervisor.status.last_error)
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
