"""One model's life. Its `run` task is the only writer: others read `status` and send commands."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import replace
from typing import Any, TypeVar

from draftgate.config.schema import NONE, Model
from draftgate.errors import DraftgateError
from draftgate.messages.launch import EngineStats
from draftgate.speculation.counters import Counters
from draftgate.speculation.setting import Length
from draftgate.supervisor.admission.gate import Gate
from draftgate.supervisor.admission.ticket import Reason
from draftgate.supervisor.commands import Adjust, Command, Park, Swap
from draftgate.supervisor.counts import Labels, Ledger, Reporter
from draftgate.supervisor.engine import diagnosis
from draftgate.supervisor.engine.diagnosis import StartError
from draftgate.supervisor.engine.launcher import Launcher
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.kept.state import KeptState
from draftgate.supervisor.restarts import RestartPolicy
from draftgate.supervisor.setup import Choice, Setup, answers_alike
from draftgate.supervisor.status import IllegalChange, Status, check_change
from draftgate.waiting import Notifier, first_of

log = logging.getLogger(__name__)

Sent = TypeVar("Sent", bound=Command)
_PATIENCE_IN_A_QUEUE = 2
_SHORT_DRAIN = 3.0
"""Seconds that a swap gives the streams that the next engine can continue."""
_SHUTTING_DOWN = "the server is shutting down"


class Supervisor:
    def __init__(
        self, name: str, model: Model, launcher: Launcher, restarts: RestartPolicy, news: Notifier
    ) -> None:
        """`news` is notified of every change of `status`."""
        self.kept = KeptState(model.max_stored_bytes)
        self.kept.adapters.configured = model.adapter_paths
        self.gate = Gate(name, model, asleep=lambda: bool(self.kept.sleep))
        self.gate.refuse("model_loading", "is still loading. Try again shortly", 5)
        self.ledger = Ledger(launcher.settings.metrics_window)
        self.reporter = Reporter(self.ledger, launcher.settings.log_interval, time.monotonic())
        self._launcher, self._restarts, self._news = launcher, restarts, news
        self._status = Status(model)
        self._commands: deque[Command] = deque()
        """The first may be under way."""
        self._writer: asyncio.Task[Any] | None = None
        self._ready_since = 0.0

    @property
    def name(self) -> str:
        return self.gate.name

    @property
    def status(self) -> Status:
        for command in reversed(self._commands):
            if isinstance(command, Swap):
                return replace(self._status, last_swap=command)
        return self._status

    @property
    def model(self) -> Model:
        return self._status.model

    @property
    def warnings(self) -> list[str]:
        of_updates = self.kept.updates.warnings if self._status.is_up else []
        return [*self._status.warnings, *self.kept.adapters.warnings, *of_updates]

    @property
    def is_settled(self) -> bool:
        """Whether no start, restart or swap is under way or due. A blocked restart is none."""
        status = self.status
        rests = self.gate.is_open or status.state == "failed" or status.is_blocked
        return rests and not status.is_swapping

    @property
    def is_idle(self) -> bool:
        return self.is_settled and not self._commands

    def send(self, command: Sent) -> Sent:
        if self._status.state == "stopped":
            command.finish(_SHUTTING_DOWN)
        else:
            self._commands.append(command)
            self._news.notify()
        return command

    async def run(self, setup: Setup) -> None:
        """Until cancelled. The engine is then left running, for its last requests."""
        self._writer = asyncio.current_task()
        self._adopt(setup)
        try:
            # No second try here: an operator is waiting for the cause.
            if await self._start(setup):
                self._give_up()
            while True:
                engine = self._status.engine
                asked = self._news.until(lambda: self._commands)
                pause = self._restarts.backoff_for_host if self._status.is_blocked else None
                await first_of(asked, *([engine.fault] if engine else []), timeout=pause)
                if self._commands:
                    error = await self._carry_out(self._commands[0])
                    self._commands.popleft().finish(error)
                    self._news.notify()
                elif engine:
                    await self._recover(engine)
                else:
                    await self._bring_back(None)
        finally:
            self._update(state="stopped")
            for command in self._commands:
                command.finish(_SHUTTING_DOWN)

    @property
    def _setup(self) -> Setup:
        assert self._status.setup
        return self._status.setup

    def _update(self, **changes: Any) -> None:
        if asyncio.current_task() is not self._writer:
            raise IllegalChange(f"only {self.name}'s own task may change it: send it a command")
        if changes.get("state", self._status.state) != self._status.state:
            check_change(self.name, self._status.state, changes["state"])
        self._status = replace(self._status, **changes)
        self._news.notify()

    async def _carry_out(self, command: Command) -> str | None:
        """Gives the error, if it failed."""
        match command:
            case Swap():
                if error := await self._swap(command):
                    drafter = command.setup.choice.drafter
                    log.error("%s: swap to %s failed: %s", self.name, drafter, error)
                return error
            case Park() if self._status.state != "failed":
                return await self._park(forces=command.forces)
            case Adjust(length, selected, resolved):
                if length is not None and (error := await self._set_length(length)):
                    return f"The length was not changed: {error}."
                now = self._setup
                self._adopt(
                    replace(
                        now, selected=selected or now.selected, resolved=resolved or now.resolved
                    )
                )
        return None

    def _adopt(self, setup: Setup) -> None:
        self._update(setup=setup, model=(model := setup.resolved.model))
        self.gate.set_limits(model)
        self.kept.adapters.configured = setup.adapters
        self.kept.responses.records.set_limit(model.max_stored_bytes)

    async def _set_length(self, length: Length) -> str | None:
        if not (engine := self._status.engine):
            return "the model has no engine"
        setting = asyncio.create_task(engine.client.set_length(length))
        try:
            # A frozen engine must not hold up its own restart, or the commands behind this one.
            await first_of(setting, engine.fault, self._news.until(lambda: len(self._commands) > 1))
            await first_of(setting, engine.fault, timeout=_PATIENCE_IN_A_QUEUE)
            if not setting.done():
                return "the engine did not answer. Try again"
            setting.result()
        except DraftgateError as error:
            return str(error)
        finally:
            setting.cancel()
        self._adopt(replace(self._setup, choice=self._setup.choice.with_length(length)))
        return None

    async def _start(self, setup: Setup) -> StartError | None:
        """`setup` is taken on only if the engine starts with it."""
        began = time.monotonic()
        try:
            engine, setup, warnings = await self._launcher.start(
                self, setup, self._setup.files or {}, self.kept
            )
        except StartError as error:
            incident = diagnosis.at_start(error, setup)
            self._update(last_incident=incident)
            return incident.error
        self._adopt(setup)
        tasks, choice = engine.client.abilities.tasks, setup.choice
        self._update(engine=engine, start_warnings=warnings, tasks=tasks, has_served=True)
        self._ready_since = time.monotonic()
        self.ledger.open(Labels(choice.drafter, choice.method), self._ready_since)
        engine.begin_service(
            lambda: self.model.stall_timeout,
            self.gate.in_use,
            self._count,
            self.kept.responses.follow(engine.client),
            self.kept.updates.follow(),
        )
        self._restarts.started()
        self._open(engine)
        seconds = self._ready_since - began
        self.gate.start_seconds = max(seconds, self.gate.start_seconds)
        log.info("%s: ready in %.0f s, drafter %s", self.name, seconds, choice.drafter)
        return None

    def _count(self, new: Counters, stats: EngineStats) -> None:
        self.ledger.add(new, time.monotonic())
        self.ledger.note_tenants(stats.tenants)

    def _open(self, engine: EngineProcess) -> None:
        self._update(state="ready", is_blocked=False)
        self.gate.open(engine)

    def _give_up(self) -> None:
        self._update(state="failed", is_blocked=False)
        self.gate.refuse("model_failed", "could not be started. The server's log says why", 60)

    def _count_restart(self, reason: str) -> None:
        counts = self._status.restarts
        self._update(restarts={**counts, reason: counts[reason] + 1})

    async def _stop(self, engine: EngineProcess) -> None:
        self._update(engine=None)
        self._restarts.served(time.monotonic() - self._ready_since)
        if engine.fault.done():
            fault = engine.fault.result()
            incident = diagnosis.in_service(StartError(fault, engine.log), engine.drafter)
            self._update(last_incident=incident)
            log.error("%s: engine %s: %s", self.name, fault.reason, incident.error)
        # Before the signal: vLLM would end the streams as if they were complete.
        self.gate.interrupt(Reason.ENGINE_LOST)
        await self.gate.drained()
        await self._launcher.stop(engine, gently=not engine.fault.done())

    async def _recover(self, engine: EngineProcess) -> None:
        self._update(state="restarting")
        self.gate.hold()
        fault, series = engine.fault.result(), self.gate.failure_series()
        await self._stop(engine)
        if not fault.by_host:
            self._restarts.failed_in_service(series)
        await self._bring_back(fault.reason)

    async def _bring_back(self, reason: str | None) -> None:
        """Returns early if the host blocks it. `run` calls it again then, with no `reason`."""
        failed_starts = 0
        while True:
            limit, setup = self.model.max_restarts, self._setup
            if self._restarts.is_exhausted(limit) and setup.choice.drafter != NONE:
                log.error("%s: keeps failing with %s, trying without", self.name, setup.selected)
                self._adopt(_without_drafter(setup))
                self._restarts.drafter_dropped()
                failed_starts = 0
            if reason:
                await asyncio.sleep(self._restarts.backoff)
                self._count_restart(reason)
            if not (error := await self._start(self._setup)):
                return None
            if error.fault.by_host:
                return await self._note_block(error)
            self._restarts.failed_to_start()
            failed_starts, reason = failed_starts + 1, "crash"
            # An engine that starts and later dies is always worth another start.
            if self._setup.choice.drafter == NONE and failed_starts >= limit:
                return self._give_up()
            log.error("%s: restart failed: %s", self.name, error)

    async def _note_block(self, error: StartError) -> None:
        """It counts against neither the model nor the drafter, unless that proves the cause."""
        self._update(state="restarting", is_blocked=True)
        if self._restarts.blocked_by_host() % 8 == 1:
            log.error("%s: the host blocks the restart, which is retried: %s", self.name, error)
        setup = self._setup
        if setup.choice.drafter == NONE or not self._restarts.doubts_host or self._commands:
            return
        if not await self._start(_without_drafter(setup)):
            # The host may have been mended just now. If not, this swap fails and goes back.
            self.send(Swap(NONE, setup))

    async def _park(self, *, forces: bool, next_setup: Setup | None = None) -> str | None:
        self.gate.hold()
        if engine := self._status.engine:
            if not await self._drain(engine, next_setup) and not forces:
                self._open(engine)
                return (
                    f"requests were still running after drain_timeout "
                    f"({self.model.drain_timeout:g} s), so nothing was changed"
                )
            await self._stop(engine)
        self._update(state="swapping", is_blocked=False)
        return None

    async def _swap(self, swap: Swap) -> str | None:
        engine, was, drafter = self._status.engine, self._status.state, swap.setup.choice.drafter
        self._update(last_swap=swap)
        if swap.previous == drafter:
            log.info("%s: swapping the engine for a new one", self.name)
        else:
            log.info("%s: swapping drafter %s for %s", self.name, swap.previous, drafter)
        if refusal := await self._park(forces=swap.forces, next_setup=swap.setup):
            return refusal
        crashed = engine.fault.result().reason if engine and engine.fault.done() else None
        self._count_restart(crashed or "swap")
        if not swap.is_change:
            self._adopt(swap.setup)
        if not (error := await self._start(swap.setup)):
            if swap.is_change:
                self._restarts.drafter_selected()
                self.gate.lift_quarantine()
            return None
        log.error("%s: %s did not start, going back", self.name, drafter)
        if was == "failed":
            self._give_up()
        elif was != "swapping" or not swap.is_change:  # Else another may have its GPUs by now.
            await self._bring_back("swap")
        serving = (
            f"the drafter '{self._setup.choice.drafter}'" if self._status.engine else "nothing"
        )
        return f"it did not start, and {serving} serves now. Cause: {error}"

    async def _drain(self, engine: EngineProcess, next_setup: Setup | None) -> bool:
        async def finish() -> None:
            sleep, stats = self.kept.sleep, engine.client.stats
            now = self._setup
            if next_setup is not None and await asyncio.to_thread(answers_alike, now, next_setup):
                await self.gate.drain(min(_SHORT_DRAIN, self.model.drain_timeout / 2))
            else:
                await self.gate.drain()
            while await stats.refresh(2) and stats.value and stats.value.background_responses:
                if sleep:
                    break
                await asyncio.sleep(0.1)

        self._update(state="draining")
        ended = await first_of(finish(), engine.fault, timeout=self.model.drain_timeout)
        await first_of(self.kept.responses.update(), engine.fault)
        return ended


def _without_drafter(setup: Setup) -> Setup:
    return replace(setup, choice=Choice(NONE, setup.resolved.plans[NONE]))
