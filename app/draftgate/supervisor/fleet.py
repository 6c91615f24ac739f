"""All the models of a server: checked, started, watched and stopped together."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping

from draftgate.config.nodes import nodes_of
from draftgate.config.schema import Config, Model
from draftgate.drafters.blocking import admit, require_devices
from draftgate.drafters.resolved import resolve_config
from draftgate.errors import DraftgateError
from draftgate.supervisor.admission.ticket import Reason
from draftgate.supervisor.commands import Swap
from draftgate.supervisor.engine.diagnosis import StartError
from draftgate.supervisor.engine.gpus import GpuAllocator
from draftgate.supervisor.engine.launcher import Launcher
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.names import Names
from draftgate.supervisor.nodes.leader import Leader
from draftgate.supervisor.nodes.peers import Activity, Peers
from draftgate.supervisor.policy import Policy
from draftgate.supervisor.restarts import RestartPolicy
from draftgate.supervisor.setup import Setup
from draftgate.waiting import Notifier, first_of

log = logging.getLogger(__name__)

_REPORT_SECONDS = 0.5


class Fleet:
    def __init__(
        self, config: Config, peer_key: bytes, policy: Policy, *, skip_check: bool
    ) -> None:
        self.config, self.skip_check = config, skip_check
        self.started = False
        """Whether every model has started or been given up."""
        self.draining = self.is_reloading = False
        self._policy, self.news = policy, Notifier()
        self.gpus, self.peers = GpuAllocator(), Peers()
        if nodes := nodes_of(config):
            self.peers = Leader(
                next(iter(config.models)), nodes, peer_key, policy.node_silence, self.news
            )
        self.launcher = Launcher(config, policy, self.gpus, self.peers)
        self._all: dict[Supervisor, asyncio.Task[None] | None] = {}
        """With those that a reload is adding or removing."""
        self.models = {name: self._register(name, model) for name, model in config.models.items()}
        """Those of `config`."""
        self.arriving: list[Supervisor] = []
        self.claimed: set[Supervisor] = set()
        """Those that a reload is changing, and so no operator may."""
        self.names = Names()
        self.index_names()
        self._reported: dict[str, StartError] = {}

    async def run(self, on_started: Callable[[], None]) -> None:
        """Until cancelled. Raises when the check fails, or when no model is left."""
        async with self.peers.listening(self._activity):
            require_devices()
            # Only now: the hub may be slow, and the gateway answers meanwhile.
            resolved = await asyncio.to_thread(resolve_config, self.config)
            self.commit(resolved.config, self.models)
            admit(resolved, skip_check=self.skip_check)
            devices = self.gpus.plan(self.config, {})
            for name, each in resolved.models.items():
                self._run_model(self.models[name], Setup.of(each, devices.get(name)))
            try:
                while True:
                    self._review(on_started)
                    await self.news.changed(_REPORT_SECONDS)
            finally:
                tasks = list(filter(None, self._all.values()))
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def _run_model(self, supervisor: Supervisor, setup: Setup) -> None:
        task = self._all[supervisor] = asyncio.create_task(supervisor.run(setup))
        task.add_done_callback(lambda _: self.news.notify())

    def _review(self, on_started: Callable[[], None]) -> None:
        """After any change of a model or a node, and whenever the log's figures may be due."""
        for task in self._all.values():
            if task and task.done():
                task.result()
        self._check_nodes()
        if not self.is_reloading:
            self._report_failures()
        for name, supervisor in self.models.items():
            supervisor.reporter.tick(name, time.monotonic(), supervisor.warnings)
        if not self.started and all(m.status.state != "starting" for m in self.models.values()):
            self.started = True
            self.news.notify()
            on_started()

    def _activity(self) -> Activity:
        gates = [supervisor.gate for supervisor in self.models.values()]
        return Activity(any(gate.is_open for gate in gates), any(gate.in_use() for gate in gates))

    def _check_nodes(self) -> None:
        self.peers.require_group()
        for supervisor in self.models.values() if self.peers.is_being_left else ():
            if supervisor.is_idle and supervisor.gate.is_open and (now := supervisor.status.setup):
                log.info(
                    "%s: a node is stopping, so requests are held until it is back", supervisor.name
                )
                supervisor.send(Swap(now.choice.drafter, now, is_change=False))

    def index_names(self) -> None:
        self.names.index(self.config, self.models)

    @contextlib.contextmanager
    def reloading(self, config: Config) -> Iterator[None]:
        """Meanwhile the server goes on even with no model that serves."""
        self.is_reloading, self.names.promised = True, frozenset(config.served_names)
        try:
            yield
        finally:
            self.is_reloading, self.names.promised = False, frozenset()
            self.claimed.clear()
            self.news.notify()

    def commit(self, config: Config, models: Mapping[str, Supervisor]) -> None:
        """All names change in one step."""
        self.config, self.models, self.arriving = config, dict(models), []
        for name, supervisor in models.items():
            supervisor.gate.name = name
        self.index_names()
        self.news.notify()

    def add(self, setup: Setup) -> Supervisor:
        """It gets no request until `commit` names it."""
        supervisor = self._register(setup.resolved.name, setup.resolved.model)
        self.arriving.append(supervisor)
        self._run_model(supervisor, setup)
        return supervisor

    async def remove(self, supervisor: Supervisor) -> None:
        """One that has no name. Its requests in flight get drain_timeout."""
        self.arriving = [each for each in self.arriving if each is not supervisor]
        supervisor.gate.retire()
        await first_of(
            supervisor.gate.drain(),
            timeout=supervisor.model.drain_timeout,
        )
        supervisor.gate.interrupt(Reason.ENGINE_LOST)
        if task := self._all.pop(supervisor):
            task.cancel()
            await asyncio.wait([task])
        await supervisor.gate.drained()
        await self.launcher.stop_all(supervisor)

    def _register(self, name: str, model: Model) -> Supervisor:
        supervisor = Supervisor(name, model, self.launcher, RestartPolicy(self._policy), self.news)
        self._all[supervisor] = None
        return supervisor

    async def refresh(self, patience: float) -> None:
        """Bring the counts up to date, as far as the engines answer in time."""
        engines = filter(None, (supervisor.status.engine for supervisor in self.models.values()))
        await asyncio.gather(*(engine.client.stats.refresh(patience) for engine in engines))

    async def drain(self) -> None:
        self.draining = True
        self.news.notify()
        for supervisor in self._all:
            supervisor.gate.shut()
        for supervisor in list(self._all):
            await supervisor.gate.drained()

    async def finished(self) -> None:
        """Until the requests that other replicas are answering have ended too."""
        for supervisor in list(self._all):
            await supervisor.gate.finished()

    async def hand_over(self) -> None:
        """Stops the engines. Their requests go on at another replica, if they can."""
        for supervisor in self._all:
            supervisor.gate.interrupt(Reason.ENGINE_LOST)
        await self.drain()
        await self.launcher.stop_all()

    async def stop(self) -> None:
        """End the requests that remain, then the engines."""
        self._end_requests()
        await self.drain()
        await self.launcher.stop_all()

    def kill(self) -> None:
        self._end_requests()
        self.launcher.kill_all()

    def _end_requests(self) -> None:
        self.draining = True
        for supervisor in self._all:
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
            fatal = DraftgateError("\n".join(lines))
            fatal.exit_status = 2 if mistyped else 1
            raise fatal
        for name, error in failed.items():
            if self._reported.get(name) is not error:
                log.error("%s could not be started, the other models go on: %s", name, error)
        self._reported = failed
