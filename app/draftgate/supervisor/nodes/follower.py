"""The side of every node but 0: runs its share of the workers whenever the leader runs its own."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import replace
from pathlib import Path

from draftgate.config.nodes import Nodes, nodes_of
from draftgate.config.schema import Config
from draftgate.drafters.blocking import admit, require_devices
from draftgate.drafters.resolved import resolve_config
from draftgate.errors import ConfigError, DraftgateError
from draftgate.messages.nodes import ConfigDigest, FollowerState, GroupRun, LeaderState, NodeFailure
from draftgate.supervisor.engine import inputs
from draftgate.supervisor.engine.diagnosis import Fault, StartError
from draftgate.supervisor.engine.gpus import GpuAllocator
from draftgate.supervisor.engine.launcher import Launcher
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.nodes.agreement import digest_of
from draftgate.supervisor.nodes.leader import REMINDER_SECONDS
from draftgate.supervisor.nodes.link import BEAT_SECONDS, Link, LinkLost
from draftgate.supervisor.nodes.peers import Peers
from draftgate.supervisor.policy import Policy
from draftgate.supervisor.setup import Setup
from draftgate.waiting import Notifier

log = logging.getLogger(__name__)


class Follower:
    def __init__(
        self, config: Config, nodes: Nodes, key: bytes, policy: Policy, *, skip_check: bool
    ) -> None:
        self.config, self.nodes, self._skip_check = config, nodes, skip_check
        self._key = key
        self._name = next(iter(config.models))
        self._gpus = GpuAllocator()
        self._launcher = Launcher(config, policy, self._gpus, Peers())
        self._silence, self._news = policy.node_silence, Notifier()
        self._offers: list[tuple[ConfigDigest, Setup]] = []
        """Of every config read, the latest last: the leader may go back to an earlier one."""
        self._selected: ConfigDigest | None = None
        self._leader = LeaderState()
        self._run: str | None = None
        self._engine: EngineProcess | None = None
        self._failure: NodeFailure | None = None
        self._leaving = False

    @property
    def is_serving(self) -> bool:
        return self._leader.serving and self._engine is not None

    async def run(self) -> None:
        """Until cancelled. Raises when the check fails, or the leader refuses or stays away."""
        try:
            require_devices()
            await self.adopt(self.config)
        except DraftgateError as error:
            await self._report_failed_check(error)
            raise
        tasks = [
            asyncio.create_task(self._stay_in_touch()),
            asyncio.create_task(self._follow_runs()),
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def adopt(self, config: Config) -> None:
        """From now on the leader may start what this config declares."""
        if nodes_of(config) != self.nodes or self._name not in config.models:
            raise ConfigError("the model's name and its nodes' settings change only by a restart")
        resolved = await asyncio.to_thread(resolve_config, config)
        admit(resolved, skip_check=self._skip_check)
        own = resolved.models[self._name]
        devices = self._gpus.plan(resolved.config, {}).get(self._name)
        for drafter in own.plans:
            setup = Setup.of(own, devices, drafter)
            digest = digest_of(own.model, setup.choice)
            others = [offer for offer in self._offers if offer[0] != digest]
            self._offers = [*others, (digest, setup)]
            if drafter == own.model.drafter:
                self._selected = digest

    async def drain(self) -> None:
        """Until the leader has ended the run, since its requests need the workers here."""
        self._leaving = True
        await asyncio.sleep(2 * BEAT_SECONDS)  # For word that is newer than the signal.
        if self._leader.serving or self._leader.busy:
            await self._news.until(lambda: not (self._leader.run and self._engine))

    async def stop(self) -> None:
        await self._launcher.stop_all()

    def kill(self) -> None:
        self._launcher.kill_all()

    async def _report_failed_check(self, error: DraftgateError) -> None:
        """If the leader is there, it need not wait for this node."""
        nodes, failure = self.nodes, NodeFailure(cause=str(error))
        with contextlib.suppress(LinkLost):
            link = await Link.connect(
                nodes.master_addr, nodes.meeting_port, 4 * BEAT_SECONDS, self._key
            )
            with contextlib.closing(link):
                await link.send(FollowerState(rank=nodes.node_rank, failure=failure))
                await link.receive(LeaderState)

    async def _stay_in_touch(self) -> None:
        address, port = self.nodes.master_addr, self.nodes.meeting_port
        timeout = self.config.models[self._name].start_timeout
        heard, reminded = time.monotonic(), -math.inf
        while True:
            try:
                link = await Link.connect(address, port, self._silence, self._key)
                try:
                    await self._beat(link)
                    log.info("%s: joined node 0 as node %d", self._name, self.nodes.node_rank)
                    while True:
                        heard, reminded = time.monotonic(), -math.inf
                        await self._beat(link)
                finally:
                    link.close()
            except LinkLost as lost:
                self._leader, now = LeaderState(), time.monotonic()
                self._news.notify()
                whom = f"node 0 at {address}, port {port}"
                if now - heard >= timeout:
                    raise DraftgateError(
                        f"{whom}, was not reached within start_timeout ({timeout:g} s): {lost}. "
                        "See that it runs, and check --master-addr, --master-port and the key"
                    ) from lost
                if now - reminded >= REMINDER_SECONDS:
                    log.info("%s: waiting for %s: %s", self._name, whom, lost)
                    reminded = now
            await asyncio.sleep(BEAT_SECONDS)

    async def _beat(self, link: Link) -> None:
        state = FollowerState(
            rank=self.nodes.node_rank,
            selected=self._selected,
            offers=tuple(digest for digest, _ in self._offers),
            run=self._run,
            has_engine=self._engine is not None,
            failure=self._failure,
            leaving=self._leaving,
        )
        await link.send(state)
        self._leader = await link.receive(LeaderState)
        self._news.notify()
        if exit_reason := self._leader.exit_reason:
            raise exit_reason.error()
        await asyncio.sleep(BEAT_SECONDS)

    async def _follow_runs(self) -> None:
        was_serving = False
        while True:
            run, engine = self._leader.run, self._engine
            if engine and not (run and run.id == self._run):
                log.info("%s: stopping the workers, since node 0's are gone", self._name)
                await self._stop_engine(engine)
            elif engine and engine.fault.done():
                self._report(engine.fault.result(), engine.log)
                await self._stop_engine(engine)
            elif run and run.id != self._run:
                await self._join(run)
            else:
                if self.is_serving and not was_serving:
                    log.info("%s: ready. Node 0 takes the requests", self._name)
                was_serving = self.is_serving
                await self._news.changed()

    async def _join(self, run: GroupRun) -> None:
        self._run, self._failure = run.id, None
        fitting = [offer for offer in self._offers if not offer[0].differences(run.digest)]
        if not fitting:
            return self._report(Fault("crash", "its config does not declare this drafter"), None)
        _, setup = fitting[-1]
        own = await asyncio.to_thread(inputs.weights, setup.resolved.model, setup.choice.plan)
        if other := next(
            (file for file in own if own[file] != run.weights.get(file, own[file])), None
        ):
            cause = f"its {other} is not node 0's. Copy the same checkpoint to every node"
            # As the host's fault, it costs no drafter, and is tried until the copy has arrived.
            return self._report(Fault("crash", cause, by_host=True), None)
        speculation = setup.choice.plan.speculation
        if speculation and speculation.candidates and run.length is not None:
            setup = replace(setup, choice=setup.choice.with_length(run.length))
        try:
            self._engine = await self._launcher.launch(self, setup, {})
            self._engine.fault.add_done_callback(lambda _: self._news.notify())
        except StartError as error:
            self._report(error.fault, None)

    async def _stop_engine(self, engine: EngineProcess) -> None:
        await self._launcher.stop(engine, gently=not engine.fault.done())
        self._engine = None
        self._news.notify()

    def _report(self, fault: Fault, engine_log: Path | None) -> None:
        log.error("%s: engine crash: %s", self._name, StartError(fault, engine_log))
        self._failure = NodeFailure(
            cause=fault.cause, bad_config=fault.bad_config, by_host=fault.by_host
        )
