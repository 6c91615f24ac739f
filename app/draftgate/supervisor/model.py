"""One model's life. Others read a supervisor and ask things of it, and it alone writes."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Any

from draftgate.config.schema import NONE, Model
from draftgate.drafters.plan import Plan
from draftgate.drafters.resolved import ResolvedModel, resolve_model
from draftgate.messages.launch import LengthState
from draftgate.speculation.setting import Length
from draftgate.supervisor import canary, incidents
from draftgate.supervisor.adapters import Adapters
from draftgate.supervisor.gate import Gate, Reason
from draftgate.supervisor.incidents import Incident
from draftgate.supervisor.ledger import Labels, Ledger
from draftgate.supervisor.lifecycle import State as State
from draftgate.supervisor.lifecycle import check_change
from draftgate.supervisor.process import EngineProcess
from draftgate.supervisor.stamps import Stamp, stamp
from draftgate.supervisor.starter import Choice, Started, Starter, StartError
from draftgate.supervisor.starter import with_length as with_length
from draftgate.supervisor.terms import terms_of

log = logging.getLogger(__name__)


@dataclass
class Swap:
    previous: str
    choice: Choice
    started: float = field(default_factory=time.time)
    finished: float | None = None
    error: str | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)
    resolved: ResolvedModel | None = None
    """The model's new settings, where a reload brings some."""
    devices: tuple[int, ...] | None = None
    selects: bool = True
    """False for a mere restart, which does not accept a fallback."""

    def finish(self, error: str | None) -> None:
        if not self.done.is_set():
            self.finished, self.error = time.time(), error
            self.done.set()


class Supervisor:
    def __init__(self, name: str, model: Model, starter: Starter, window: float) -> None:
        self.name, self.model = name, model
        self.gate = Gate(
            name, model.max_queued_requests, model.hold_timeout, model.quarantine_seconds
        )
        self.gate.refuse("model_loading", "is still loading. Try again shortly", 5)
        self.ledger = Ledger(window)
        self.plans: dict[str, Plan] = {}
        self.selected = model.drafter
        """The operator's choice, which `choice` departs from after a fallback."""
        self.choice: Choice | None = None
        self.restarts = {"crash": 0, "stall": 0, "swap": 0}
        self.last_incident: Incident | None = None
        self.last_swap: Swap | None = None
        self.cards: dict[str, dict[str, Any]] = {}
        self.adapters = Adapters()
        self.resolved: ResolvedModel | None = None
        self.weights: Stamp = frozenset()
        """Of the local checkpoints, as the engine loaded them."""
        self.tasks: tuple[str, ...] = ()
        self._state: State = "starting"
        self._starter = starter
        self._started: Started | None = None
        self._swap_asked = asyncio.Event()
        self._failures = self._series = 0
        self._excused_series: int | None = None
        self._ready_since = 0.0

    @property
    def state(self) -> State:
        return self._state

    @property
    def last_error(self) -> StartError | None:
        return self.last_incident.error if self.last_incident else None

    @property
    def engine(self) -> EngineProcess | None:
        return self._started.engine if self._started else None

    @property
    def fallen_back(self) -> bool:
        return self.choice is not None and self.choice.drafter != self.selected

    @property
    def length(self) -> LengthState:
        stats = self.engine.stats.value if self.engine else None
        return stats.length if stats else LengthState()

    @property
    def warnings(self) -> list[str]:
        """What is wrong with the engine that runs now."""
        warnings = [*(self._started.warnings if self._started else ()), *self.length.notes]
        stats = self.engine.stats.value if self.engine else None
        if stats and stats.counters.drafts and not canary.is_poor(stats.counters):
            warnings = canary.withdrawn(warnings)
        if self.fallen_back:
            warnings.append(
                f"serving without a drafter: the engine kept failing with '{self.selected}'. "
                "See last_error and the engine log, then select the drafter again"
            )
        return warnings

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return self.adapters.names(self.model.adapters)

    async def note_adapter(
        self, request: dict[str, Any], engine: EngineProcess, *, loaded: bool
    ) -> None:
        self.adapters.note(request, loaded=loaded)
        self.cards = await engine.cards()

    def adopt(self, resolved: ResolvedModel) -> None:
        """Takes on new settings. Those that an engine starts with wait for its next start."""
        model = resolved.model
        self.resolved, self.model, self.plans = resolved, model, dict(resolved.plans)
        self.gate.set_limits(
            model.max_queued_requests, model.hold_timeout, model.quarantine_seconds
        )
        if self.engine:
            self.engine.stall_timeout = model.stall_timeout
        if self.engine and self.engine.drafter == model.drafter:
            self.selected = model.drafter

    def objection(self, model: Model, choice: Choice) -> str | None:
        """Why the model's other nodes could not start this."""
        leader = self._starter.leader
        return leader.objection(terms_of(model, choice.drafter, choice.plan)) if leader else None

    def request_swap(
        self,
        choice: Choice,
        resolved: ResolvedModel | None = None,
        devices: tuple[int, ...] | None = None,
    ) -> Swap:
        assert self.choice
        if resolved is None:
            self.plans[choice.drafter] = choice.plan
        self.last_swap = Swap(self.choice.drafter, choice, resolved=resolved, devices=devices)
        self._swap_asked.set()
        return self.last_swap

    def restart_gently(self) -> bool:
        """Once its requests are done. False if it is not serving undisturbed now."""
        if not (self.choice and self.gate.is_open) or self._swap_asked.is_set():
            return False
        self.request_swap(self.choice).selects = False
        return True

    def remember_length(self, length: Length) -> None:
        """So that a restart keeps a length that was set live."""
        assert self.choice
        self.choice = with_length(self.choice, length)

    def keep_drafter(self) -> None:
        """Makes the drafter that serves the selected one, which accepts a fallback."""
        assert self.choice
        self.selected = self.choice.drafter

    def shut(self, *, at_once: bool = False) -> None:
        """Takes no more requests. `at_once` also ends those that are running."""
        self.gate.shut()
        if at_once:
            self.gate.interrupt(Reason.SHUTDOWN)

    async def retire(self) -> None:
        """After `run` has ended."""
        if engine := self.engine:
            await self._stop(engine)
        await self._starter.stop_all(self.name)  # One that was still starting.

    async def run(self, resolved: ResolvedModel | None = None) -> None:
        resolved = resolved or await asyncio.to_thread(resolve_model, self.name, self.model)
        self.model, self.selected = resolved.model, resolved.model.drafter
        self.resolved = resolved
        self.plans = {**resolved.plans, **self.plans}  # Any that a caller gave beforehand stand.
        self.choice = Choice(self.selected, self.plans[self.selected])
        try:
            # No second try here: an operator is waiting for the cause.
            if await self._start(self.choice):
                self._give_up()
            while True:
                await self._next_event()
                if self._swap_asked.is_set():
                    await self._swap()
                elif self.engine:
                    await self._recover(self.engine)
        finally:
            self._become("stopped")
            if self.last_swap:
                self.last_swap.finish("the server is shutting down")

    def _become(self, state: State) -> None:
        check_change(self.name, self._state, state)
        self._state = state

    async def _next_event(self) -> None:
        asked = asyncio.create_task(self._swap_asked.wait())
        events: list[asyncio.Future[Any]] = [asked, *([self.engine.fault] if self.engine else [])]
        try:
            await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        finally:
            asked.cancel()

    async def _start(self, choice: Choice, new: ResolvedModel | None = None) -> StartError | None:
        """`new` settings are taken on only if the engine starts with them."""
        began, resolved = time.monotonic(), new or self.resolved
        model, doubts = (
            new.model if new else self.model,
            resolved.target_findings if resolved else (),
        )
        weights = await asyncio.to_thread(stamp, model, choice.plan)
        try:
            started = await self._starter.start(self.name, model, choice, self.adapters)
        except StartError as error:
            self.last_incident = incidents.at_start(error, model.model, choice, doubts)
            return self.last_error
        if new:
            self.adopt(new)
        self.weights, self.tasks = weights, started.engine.abilities.tasks
        self._started, self.choice, self.cards = started, choice, started.cards
        self._ready_since = time.monotonic()
        self.ledger.open(Labels(choice.drafter, choice.method), self._ready_since)
        started.engine.begin_service(
            self.model.stall_timeout,
            self.gate.in_use,
            lambda counts: self.ledger.add(counts, time.monotonic()),
        )
        self._open(started.engine)
        seconds = self._ready_since - began
        log.info("%s: ready in %.0f s, drafter %s", self.name, seconds, choice.drafter)
        return None

    def _open(self, engine: EngineProcess) -> None:
        self._become("ready")
        self.gate.open(engine)

    def _give_up(self) -> None:
        self._become("failed")
        self.gate.refuse("model_failed", "could not be started. The server's log says why", 60)

    async def _stop(self, engine: EngineProcess) -> None:
        self._started = None
        if engine.fault.done():
            fault = engine.fault.result()
            self.last_incident = incidents.in_service(StartError(fault, engine.log), engine.drafter)
            log.error("%s: engine %s: %s", self.name, fault.reason, self.last_error)
        # Before the signal: vLLM would end the streams as if they were complete.
        self.gate.interrupt(Reason.ENGINE_LOST)
        await self.gate.drained()
        await self._starter.stop(engine, gently=not engine.fault.done())

    async def _recover(self, engine: EngineProcess) -> None:
        self._become("restarting")
        self.gate.hold()
        if time.monotonic() - self._ready_since >= self._starter.policy.steady_after:
            self._failures, self._excused_series = 0, None
        # One request's failures count once, so that it cannot cost the model its drafter. A
        # second's all count, or a drafter that fails under load would seldom be dropped.
        before, self._series = self._series, self.gate.failure_series()
        if before == self._series and self._excused_series in (None, self._series):
            self._excused_series = self._series
        elif not engine.fault.result().by_host:
            self._failures += 1
        await self._stop(engine)
        await self._bring_back(engine.fault.result().reason)

    async def _bring_back(self, reason: str) -> None:
        assert self.choice
        policy, failed_starts = self._starter.policy, 0
        while True:
            if self._failures > self.model.max_restarts and self.choice.drafter != NONE:
                log.error("%s: keeps failing with %s, trying without", self.name, self.selected)
                self.choice = Choice(NONE, self.plans[NONE])
                self._failures, failed_starts = 1, 0
            if self._failures:
                backoff = policy.first_backoff * 2 ** min(self._failures - 1, 16)
                await asyncio.sleep(min(backoff, policy.longest_backoff))
            self.restarts[reason] += 1
            if not (error := await self._start_when_host_allows(self.choice)):
                return None
            self._failures, failed_starts, reason = self._failures + 1, failed_starts + 1, "crash"
            # An engine that starts and later dies is always worth another start.
            if self.choice.drafter == NONE and failed_starts >= self.model.max_restarts:
                return self._give_up()
            log.error("%s: restart failed: %s", self.name, error)

    async def _start_when_host_allows(self, choice: Choice) -> StartError | None:
        """A start that the host blocks counts against neither the drafter nor the model."""
        tries = 0
        while (error := await self._start(choice)) and error.fault.by_host:
            if tries % 8 == 0:
                log.error("%s: the host blocks the restart, which is retried: %s", self.name, error)
            await asyncio.sleep(self._starter.policy.first_backoff * 2 ** min(tries, 3))
            tries += 1
        return error

    async def _swap(self) -> None:
        assert self.last_swap
        swap, engine = self.last_swap, self.engine
        self._swap_asked.clear()
        if swap.previous == swap.choice.drafter:
            log.info("%s: swapping the engine for a new one", self.name)
        else:
            log.info(
                "%s: swapping drafter %s for %s", self.name, swap.previous, swap.choice.drafter
            )
        self.gate.hold()
        if engine:
            if not await self._drain(engine):
                self._open(engine)
                return self._fail_swap(
                    swap,
                    f"requests were still running after drain_timeout "
                    f"({self.model.drain_timeout:g} s), so nothing was changed",
                )
            await self._stop(engine)
        self._become("swapping")
        crashed = engine.fault.result().reason if engine and engine.fault.done() else None
        self.restarts[crashed or "swap"] += 1
        devices = self._starter.assign(self.name, swap.devices) if swap.resolved else None
        if not (error := await self._start(swap.choice, swap.resolved)):
            if swap.selects:
                self.selected, self._failures = swap.choice.drafter, 0
            return swap.finish(None)
        if swap.resolved:
            self._starter.assign(self.name, devices)
        log.error("%s: %s did not start, going back", self.name, swap.choice.drafter)
        if engine:
            await self._bring_back("swap")
        else:
            self._give_up()
        assert self.choice
        serving = f"the drafter '{self.choice.drafter}'" if self.engine else "nothing"
        return self._fail_swap(swap, f"it did not start, and {serving} serves now. Cause: {error}")

    async def _drain(self, engine: EngineProcess) -> bool:
        self._become("draining")
        drained = asyncio.create_task(self.gate.drained())
        events: list[asyncio.Future[Any]] = [drained, engine.fault]
        try:
            done, _ = await asyncio.wait(
                events, timeout=self.model.drain_timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            drained.cancel()
        if done and not engine.fault.done():
            await engine.stats.refresh(2)  # Its last counts.
        return bool(done)

    def _fail_swap(self, swap: Swap, why: str) -> None:
        log.error("%s: swap to %s failed: %s", self.name, swap.choice.drafter, why)
        swap.finish(why)
