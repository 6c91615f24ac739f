"""Node 0's side of a model that spans nodes: gathers the followers, and hears of their faults."""

import asyncio
import contextlib
import logging
import os
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from draftgate.config.nodes import Nodes
from draftgate.config.schema import Model
from draftgate.errors import DraftgateError
from draftgate.messages.nodes import ConfigDigest, FollowerState, GroupRun, LeaderState, NodeFailure
from draftgate.supervisor.engine import inputs
from draftgate.supervisor.engine.diagnosis import Fault
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.nodes.agreement import digest_of, disagreement
from draftgate.supervisor.nodes.link import BEAT_SECONDS, LONGEST_LINE, Link, LinkLost
from draftgate.supervisor.nodes.peers import Activity, Peers
from draftgate.supervisor.setup import Choice
from draftgate.waiting import Notifier

log = logging.getLogger(__name__)

REMINDER_SECONDS = 30
_SAME_LINE = "Start every node with the same versions, config and flags, but for --node-rank"


@dataclass(eq=False)
class _Member:
    rank: int
    state: FollowerState
    since: float = field(default_factory=time.monotonic)
    reported_run: str | None = None


class Leader(Peers):
    def __init__(self, name: str, nodes: Nodes, key: bytes, silence: float, news: Notifier) -> None:
        """`news` is notified of every word from a follower."""
        self._news, self._key = news, key
        self._name, self._nodes, self._silence = name, nodes, silence
        self._members: dict[int, _Member] = {}
        self._links: set[Link] = set()
        self._wanted: ConfigDigest | None = None
        self._weights: dict[str, str] = {}
        self._run: GroupRun | None = None
        self._engine: EngineProcess | None = None
        self._last_run: str | None = None
        self._has_failed = False
        self._exit_reason: NodeFailure | None = None

    @contextlib.asynccontextmanager
    async def listening(self, activity: Callable[[], Activity]) -> AsyncIterator[None]:
        servers = await self._listen(activity)
        try:
            yield
        except DraftgateError as error:
            failure = NodeFailure(cause=f"node 0: {error}", bad_config=error.exit_status == 2)
            self._exit_reason = self._exit_reason or failure
            await self._news.until(lambda: not self._members, 4 * BEAT_SECONDS)
            raise
        finally:
            self._run = self._engine = None
            for server in servers:
                server.close()
            for link in self._links:
                link.close()

    async def _listen(self, activity: Callable[[], Activity]) -> list[asyncio.Server]:
        def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Awaitable[None]:
            return self._talk(Link(reader, writer, self._silence, self._key), activity)

        # The master's name may not lead here yet, as in a new pod, or may lead here through a NAT.
        address, port = self._nodes.master_addr, self._nodes.meeting_port
        servers, errors = [], []
        for host in dict.fromkeys(filter(None, (address, os.environ.get("VLLM_HOST_IP")))):
            try:
                servers.append(await asyncio.start_server(talk, host, port, limit=LONGEST_LINE))
            except OSError as error:
                errors.append(error)
        if not servers:
            raise DraftgateError(
                f"cannot listen for the other nodes at {address} on port {port}, which is "
                f"--master-port + 1: {errors[0].strerror}. Give every node another --master-port, "
                "or if that address is not this node's own, set VLLM_HOST_IP to one that is"
            )
        return servers

    async def gather(self, model: Model, choice: Choice) -> Fault | None:
        self._wanted, began, timeout = (
            digest_of(model, choice),
            time.monotonic(),
            model.start_timeout,
        )

        def settled() -> bool:
            return not (self._exit_reason or self._missing())

        await self._news.until(settled, min(timeout, 2 * BEAT_SECONDS))
        while not settled():
            if self._exit_reason:
                await asyncio.Event().wait()  # The server is about to end.
            missing = self._missing()
            whom = f"node{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
            where = f"{self._nodes.master_addr}, port {self._nodes.meeting_port}"
            if (left := began + timeout - time.monotonic()) <= 0:
                cause = (
                    f"{whom} did not join within start_timeout ({timeout:g} s). See that every "
                    f"node runs, and can reach {where}"
                )
                return Fault("stall", cause, by_host=True)
            log.info("%s: waiting for %s to join at %s", self._name, whom, where)
            await self._news.until(settled, min(left, REMINDER_SECONDS))
        self._weights = await asyncio.to_thread(inputs.weights, model, choice.plan)
        return None

    def require_group(self) -> None:
        if self._exit_reason:
            raise self._exit_reason.error()

    @property
    def is_being_left(self) -> bool:
        return any(member.state.leaving for member in self._members.values())

    def begin(self, engine: EngineProcess, choice: Choice) -> None:
        length = choice.plan.speculation.length if choice.plan.speculation else None
        assert self._wanted
        self._run = GroupRun(
            id=uuid.uuid4().hex, digest=self._wanted, length=length, weights=self._weights
        )
        self._engine, self._last_run = engine, self._run.id

    def end(self, engine: EngineProcess) -> None:
        if engine is self._engine:
            self._has_failed = engine.fault.done()
            self._run = self._engine = None

    def mismatch(self, model: Model, choice: Choice) -> str | None:
        digest = digest_of(model, choice)
        for rank, member in sorted(self._members.items()):
            if differs := disagreement(rank, digest, member.state.offers):
                return (
                    f"{differs}. Give every follower the same config and checkpoints, send it "
                    "SIGHUP, and try again"
                )
        return None

    def _missing(self) -> list[int]:
        ready = (m for m in self._members.values() if not (m.state.has_engine or m.state.leaving))
        present = {member.rank for member in ready if not self._differs(member)}
        return [rank for rank in range(1, self._nodes.nnodes) if rank not in present]

    def _differs(self, member: _Member) -> str | None:
        # At the first start, a drafter that is only declared is most likely a mistake.
        state = member.state
        offers = state.offers if self._last_run else filter(None, [state.selected])
        return disagreement(member.rank, self._wanted, offers) if self._wanted else None

    async def _talk(self, link: Link, activity: Callable[[], Activity]) -> None:
        member, why = None, "it was turned away"
        self._links.add(link)
        try:
            await link.greet()
            state = await link.receive(FollowerState)
            member = _Member(state.rank, state)
            while not (answer := self._answer(member, activity)).exit_reason:
                self._news.notify()
                await link.send(answer)
                member.state = await link.receive(FollowerState)
            await link.send(answer)
        except LinkLost as lost:
            why = str(lost)
        finally:
            self._links.discard(link)
            link.close()
            self._news.notify()
            if member and self._members.get(member.rank) is member:
                del self._members[member.rank]
                self._fail(Fault("crash", f"node {member.rank} is gone: {why}", by_host=True))

    def _answer(self, member: _Member, activity: Callable[[], Activity]) -> LeaderState:
        if self._exit_reason:
            return LeaderState(exit_reason=self._exit_reason)
        failure = member.state.failure
        if failure and not member.state.selected:
            return self._turn_away(member, f"on node {member.rank}: {failure.cause}", usage=False)
        if differs := self._differs(member):
            return self._turn_away(member, f"{differs}. {_SAME_LINE}")
        if member.rank not in self._members:
            self._members[member.rank] = member
            log.info("%s: node %d has joined", self._name, member.rank)
        elif self._members[member.rank] is not member:
            # It may be the same node, back before its silence was noticed.
            if time.monotonic() - member.since < 2 * self._silence:
                return LeaderState()
            return self._turn_away(
                member, f"two nodes have --node-rank {member.rank}. Give each its own"
            )
        if failure and member.reported_run != member.state.run == self._last_run:
            member.reported_run, cause = self._last_run, f"on node {member.rank}: {failure.cause}"
            if self._engine and not self._engine.fault.done():
                self._fail(Fault("crash", cause, failure.bad_config, failure.by_host))
            elif self._engine or self._has_failed:
                # The engine here failed first, perhaps only as an echo of it.
                log.error("%s: also %s", self._name, cause)
        serving, busy = activity()
        return LeaderState(run=self._run, serving=serving, busy=busy)

    def _turn_away(self, member: _Member, cause: str, *, usage: bool = True) -> LeaderState:
        exit_reason = NodeFailure(cause=cause, bad_config=usage)
        is_needed = member.rank < self._nodes.nnodes and member.rank not in self._members
        # It would come back the same. Once all have restarted, all have read their configs anew.
        if is_needed or not self._last_run:
            self._exit_reason = exit_reason
        else:
            log.error("%s: a node was turned away: %s", self._name, cause)
        return LeaderState(exit_reason=exit_reason)

    def _fail(self, fault: Fault) -> None:
        if engine := self._engine:
            engine.fail(fault)
            self.end(engine)
