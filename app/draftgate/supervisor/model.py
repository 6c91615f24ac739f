"""One model's life. Its `run` task is the only writer: others read `status` and send commands."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import replace
from typing import Any, TypeVar

from draftgate.config.schema import NONE, Model
from draftgate.drafters.resolved import ResolvedModel
from draftgate.errors import DraftgateError
from draftgate.speculation.setting import Length
from draftgate.supervisor.adapters import Adapters
from draftgate.supervisor.admission.gate import Gate
from draftgate.supervisor.admission.ticket import Reason
from draftgate.supervisor.choice import Choice
from draftgate.supervisor.commands import Adjust, Command, Swap
from draftgate.supervisor.counts import Labels, Ledger
from draftgate.supervisor.engine import diagnosis
from draftgate.supervisor.engine.diagnosis import StartError
from draftgate.supervisor.engine.fingerprint import fingerprint
from draftgate.supervisor.engine.launcher import Launcher
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.restarts import RestartPolicy
from draftgate.supervisor.status import IllegalChange, Status, check_change
from draftgate.waiting import Notifier, first_of

log = logging.getLogger(__name__)

Sent = TypeVar("Sent", bound=Command)
_PATIENCE_IN_A_QUEUE = 2
_SHUTTING_DOWN = "the server is shutting down"


class Supervisor:
    def __init__(
        self, name: str, model: Model, launcher: Launcher, restarts: RestartPolicy, news: Notifier
    ) -> None:
        """`news` is notified of every change of `status`."""
        self.name = name
        self.gate = Gate(name, model)
        self.gate.refuse("model_loading", "is still loading. Try again shortly", 5)
        self.ledger, self.adapters = Ledger(launcher.settings.metrics_window), Adapters()
        self._launcher, self._restarts, self._news = launcher, restarts, news
        self._status = Status(model, model.drafter)
        self._commands: deque[Command] = deque()
        """The first may be under way."""
        self._writer: asyncio.Task[Any] | None = None
        self._ready_since = 0.0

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
    def adapter_names(self) -> tuple[str, ...]:
        return self.adapters.names(self.model.adapters)

    @property
    def is_settled(self) -> bool:
        """Whether no start, restart or swap is under way or due."""
        status = self.status
        return not status.is_swapping and (self.gate.is_open or status.state == "failed")

    async def settled(self, timeout: float) -> None:
        await self._news.until(lambda: self.is_settled or self._status.state == "stopped", timeout)

    def send(self, command: Sent) -> Sent:
        if self._status.state == "stopped":
            command.finish(_SHUTTING_DOWN)
        else:
            self._commands.append(command)
            self._news.notify()
        return command

    async def run(self, resolved: ResolvedModel) -> None:
        """Until cancelled. The engine is then left running, for its last requests."""
        self._writer, drafter = asyncio.current_task(), resolved.model.drafter
        self._adopt(resolved)
        self._update(selected=drafter, choice=Choice(drafter, resolved.plans[drafter]))
        try:
            # No second try here: an operator is waiting for the cause.
            if await self._start(self._choice):
                self._give_up()
            while True:
                engine = self._status.engine
                asked = self._news.until(lambda: self._commands)
                await first_of(asked, *([engine.fault] if engine else []))
                if self._commands:
                    error = await self._carry_out(self._commands[0])
                    self._commands.popleft().finish(error)
                    self._news.notify()
                elif engine:
                    await self._recover(engine)
        finally:
            self._update(state="stopped")
            for command in self._commands:
                command.finish(_SHUTTING_DOWN)

    @property
    def _choice(self) -> Choice:
        assert self._status.choice
        return self._status.choice

    def _update(self, **changes: Any) -> None:
        if asyncio.current_task() is not self._writer:
            raise IllegalChange(f"only {self.name}'s own task may change it: send it a command")
        if "state" in changes:
            check_change(self.name, self._status.state, changes["state"])
        self._status = replace(self._status, **changes)
        self._news.notify()

    async def _carry_out(self, command: Command) -> str | None:
        """Gives the error, if it failed."""
        match command:
            case Swap():
                if error := await self._swap(command):
                    log.error("%s: swap to %s failed: %s", self.name, command.choice.drafter, error)
                return error
            case Adjust():
                if command.length is not None and (error := await self._set_length(command.length)):
                    return f"The length was not changed: {error}."
                if command.keeps_drafter:
                    self._update(selected=self._choice.drafter)
                if command.resolved:
                    self._adopt(command.resolved)
        return None

    def _adopt(self, resolved: ResolvedModel) -> None:
        model = resolved.model
        self._update(resolved=resolved, model=model, plans=resolved.plans)
        self.gate.set_limits(model)
        if (engine := self._status.engine) and engine.drafter == model.drafter:
            self._update(selected=model.drafter)

    async def _set_length(self, length: Length) -> str | None:
        if not (engine := self._status.engine):
            return "the model has failed"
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
        self._update(choice=self._choice.with_length(length))
        return None

    async def _start(self, choice: Choice, new: ResolvedModel | None = None) -> StartError | None:
        """`new` settings are taken on only if the engine starts with them."""
        began, resolved = time.monotonic(), new or self._status.resolved
        assert resolved
        weights = await asyncio.to_thread(fingerprint, resolved.model, choice.plan)
        try:
            engine, warnings = await self._launcher.start(resolved, choice, self.adapters)
        except StartError as error:
            incident = diagnosis.at_start(
                error, resolved.model.model, choice, resolved.target_findings
            )
            self._update(last_incident=incident)
            return incident.error
        if new:
            self._adopt(new)
        tasks = engine.client.abilities.tasks
        self._update(
            engine=engine, choice=choice, start_warnings=warnings, weights=weights, tasks=tasks
        )
        self._ready_since = time.monotonic()
        self.ledger.open(Labels(choice.drafter, choice.method), self._ready_since)
        engine.begin_service(
            lambda: self.model.stall_timeout,
            self.gate.in_use,
            lambda counts: self.ledger.add(counts, time.monotonic()),
        )
        self._open(engine)
        seconds = self._ready_since - began
        log.info("%s: ready in %.0f s, drafter %s", self.name, seconds, choice.drafter)
        return None

    def _open(self, engine: EngineProcess) -> None:
        self._update(state="ready")
        self.gate.open(engine)

    def _give_up(self) -> None:
        self._update(state="failed")
        self.gate.refuse("model_failed", "could not be started. The server's log says why", 60)

    def _count_restart(self, reason: str) -> None:
        counts = self._status.restarts
        self._update(restarts={**counts, reason: counts[reason] + 1})

    async def _stop(self, engine: EngineProcess) -> None:
        self._update(engine=None)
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
        fault, served = engine.fault.result(), time.monotonic() - self._ready_since
        self._restarts.failed_in_service(served, self.gate.failure_series(), by_host=fault.by_host)
        await self._stop(engine)
        await self._bring_back(fault.reason)

    async def _bring_back(self, reason: str) -> None:
        failed_starts = 0
        while True:
            limit, status = self.model.max_restarts, self._status
            if self._restarts.is_exhausted(limit) and self._choice.drafter != NONE:
                log.error("%s: keeps failing with %s, trying without", self.name, status.selected)
                self._update(choice=Choice(NONE, status.plans[NONE]))
                self._restarts.drafter_dropped()
                failed_starts = 0
            await asyncio.sleep(self._restarts.backoff)
            self._count_restart(reason)
            if not (error := await self._start_when_host_allows()):
                return None
            self._restarts.failed_to_start()
            failed_starts, reason = failed_starts + 1, "crash"
            # An engine that starts and later dies is always worth another start.
            if self._choice.drafter == NONE and failed_starts >= limit:
                return self._give_up()
            log.error("%s: restart failed: %s", self.name, error)

    async def _start_when_host_allows(self) -> StartError | None:
        """A start that the host blocks counts against neither the drafter nor the model."""
        tries = 0
        while (error := await self._start(self._choice)) and error.fault.by_host:
            if tries % 8 == 0:
                log.error("%s: the host blocks the restart, which is retried: %s", self.name, error)
            await asyncio.sleep(self._restarts.backoff_for_host(tries))
            tries += 1
        return error

    async def _swap(self, swap: Swap) -> str | None:
        engine, choice = self._status.engine, swap.choice
        self._update(last_swap=swap)
        if swap.resolved is None:
            self._update(plans={**self._status.plans, choice.drafter: choice.plan})
        if swap.previous == choice.drafter:
            log.info("%s: swapping the engine for a new one", self.name)
        else:
            log.info("%s: swapping drafter %s for %s", self.name, swap.previous, choice.drafter)
        self.gate.hold()
        if engine:
            if not await self._drain(engine):
                self._open(engine)
                return (
                    f"requests were still running after drain_timeout "
                    f"({self.model.drain_timeout:g} s), so nothing was changed"
                )
            await self._stop(engine)
        self._update(state="swapping")
        crashed = engine.fault.result().reason if engine and engine.fault.done() else None
        self._count_restart(crashed or "swap")
        gpus = self._launcher.gpus
        before = gpus.assigned(self.name)
        gpus.assign(self.name, swap.devices if swap.resolved else before)
        if not (error := await self._start(choice, swap.resolved)):
            if swap.selects:
                self._update(selected=choice.drafter)
                self._restarts.drafter_selected()
            return None
        gpus.assign(self.name, before)
        log.error("%s: %s did not start, going back", self.name, choice.drafter)
        if engine:
            await self._bring_back("swap")
        else:
            self._give_up()
        serving = f"the drafter '{self._choice.drafter}'" if self._status.engine else "nothing"
        return f"it did not start, and {serving} serves now. Cause: {error}"

    async def _drain(self, engine: EngineProcess) -> bool:
        self._update(state="draining")
        ended = await first_of(self.gate.drained(), engine.fault, timeout=self.model.drain_timeout)
        if ended and not engine.fault.done():
            await engine.client.stats.refresh(2)  # Its last counts.
        return ended
