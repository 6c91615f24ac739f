"""Bringing one engine up: launch, load, canary."""

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from draftgate import installed
from draftgate.config.nodes import nodes_in
from draftgate.config.schema import AUTO, Config, Model
from draftgate.drafters.devices import assign_devices, occupied_gpus
from draftgate.drafters.plan import Plan
from draftgate.errors import DraftgateError
from draftgate.speculation.setting import Length
from draftgate.supervisor import blocks, canary, echo, logs
from draftgate.supervisor.adapters import Adapters
from draftgate.supervisor.echo import Echo
from draftgate.supervisor.engine_output import EngineOutput
from draftgate.supervisor.leader import Leader
from draftgate.supervisor.process import EngineProcess, Fault
from draftgate.supervisor.terms import terms_of
from draftgate.supervisor.turns import Turns

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


@dataclass(frozen=True)
class Policy:
    """How engines are run. Only tests and benchmarks change it."""

    command: tuple[str, ...] = (sys.executable, "-P", "-m", "draftgate.engine")
    first_backoff: float = 1
    longest_backoff: float = 60
    steady_after: float = 300
    """Seconds of service after which earlier failures are forgotten."""
    stop_grace: float = 8
    node_silence: float = 15
    """Seconds without word after which another node counts as gone."""


@dataclass(frozen=True)
class Choice:
    drafter: str
    plan: Plan

    @property
    def method(self) -> str:
        return self.plan.speculation.method if self.plan.speculation else "none"


def with_length(choice: Choice, length: Length) -> Choice:
    if not (speculation := choice.plan.speculation):
        return choice
    changed = speculation.model_copy(update={"length": length})
    return Choice(choice.drafter, replace(choice.plan, speculation=changed))


@dataclass(frozen=True)
class Started:
    engine: EngineProcess
    warnings: tuple[str, ...]
    cards: dict[str, dict[str, Any]]
    """vLLM's entries of `/v1/models`, by name."""


class StartError(DraftgateError):
    def __init__(self, fault: Fault, engine_log: Path | None, advice: str | None = None) -> None:
        lines = [fault.cause, advice, f"Engine log: {engine_log}" if engine_log else None]
        super().__init__("\n  ".join(filter(None, lines)))
        self.fault, self.engine_log = fault, engine_log
        self.exit_status = 2 if fault.bad_config else 1


@dataclass
class Starter:
    """Shared by all models, so that those on one GPU start in turn."""

    policy: Policy
    log_folder: Path
    devices: dict[str, tuple[int, ...] | None]
    """By model. Empty on a CPU."""
    engines: int
    metrics_window: float
    echoes: bool = False
    max_log_bytes: int | None = None
    leader: Leader | None = None
    """Of a model that spans nodes, whose engines start and stop together."""
    _turns: Turns = field(default_factory=Turns)
    _live: dict[EngineProcess, str] = field(default_factory=dict)
    """Each with its model."""

    @classmethod
    def for_config(cls, config: Config, policy: Policy) -> "Starter":
        return cls(
            policy,
            logs.log_folder(config.server.log_dir),
            {} if installed.is_cpu_build() else assign_devices(config),
            len(config.models),
            config.server.metrics_window,
            echo.is_wanted(config.server.engine_log),
            config.server.max_log_bytes,
        )

    async def start(
        self, name: str, model: Model, choice: Choice, adapters: Adapters | None = None
    ) -> Started:
        options, env = self._options(name, choice), {**os.environ, **choice.plan.env}
        async with self._turns.take(occupied_gpus(options, env) if self.devices else set()):
            if self.leader:
                terms = terms_of(model, choice.drafter, choice.plan)
                if fault := await self.leader.gather(terms, model.start_timeout):
                    raise StartError(fault, None)
            engine = await self.launch(name, model, choice)
            if self.leader:
                speculation = choice.plan.speculation
                self.leader.begin(engine, speculation.length if speculation else None)
            try:
                warming = _warm(engine, name, model, choice, adapters or Adapters())
                return await _watch_start(engine, name, model.start_timeout, warming)
            except asyncio.CancelledError:
                engine.kill()  # Its model is being removed, or the server is ending.
                raise
            except StartError as error:
                fault = _with_hosts_part(error.fault, engine)
                await self.stop(engine, gently=False)
                raise StartError(fault, engine.log) from error
            except OSError as error:
                await self.stop(engine, gently=False)
                raise _blocked(error) from error

    async def launch(self, name: str, model: Model, choice: Choice) -> EngineProcess:
        """Only the process: nothing waits for it to load."""
        engine, file = None, logs.new_log_if_possible(self.log_folder, name)
        try:
            output = EngineOutput(file, Echo(name) if self.echoes else None, self.max_log_bytes)
            engine = EngineProcess(choice.drafter, file, output)
            self._live[engine] = name
            self._launch(engine, name, model, choice, self._options(name, choice))
        except OSError as error:
            if engine:
                await self.stop(engine, gently=False)
            if file and not logs.size(file):
                with contextlib.suppress(OSError):
                    file.unlink()  # Or each try would leave an empty one.
            raise _blocked(error) from error
        return engine

    def assign(self, name: str, devices: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """Gives the GPUs that the model had before."""
        before = self.devices.get(name)
        if self.devices:
            self.devices[name] = devices
        return before

    async def stop(self, engine: EngineProcess, *, gently: bool) -> None:
        if self.leader:
            self.leader.end(engine)
        # Even a broken engine gets a moment, in which vLLM frees its shared memory.
        await engine.stop(self.policy.stop_grace / (1 if gently else 4))
        self._live.pop(engine, None)

    async def stop_all(self, model: str | None = None) -> None:
        engines = [engine for engine, name in self._live.items() if model in (None, name)]
        await asyncio.gather(*(self.stop(engine, gently=True) for engine in engines))

    def kill_all(self) -> None:
        for engine in self._live:
            engine.kill()

    def _options(self, name: str, choice: Choice) -> dict[str, Any]:
        options = dict(choice.plan.engine)
        if devices := self.devices.get(name):
            options["device_ids"] = list(devices)
        return options | nodes.engine_options if (nodes := nodes_in(options)) else options

    def _launch(
        self,
        engine: EngineProcess,
        name: str,
        model: Model,
        choice: Choice,
        options: dict[str, Any],
    ) -> None:
        engine.launch(
            self.policy.command,
            choice.plan.env,
            place=f"models.{name}",
            model=model.model,
            served_names=(name, *model.aliases),
            options=options,
            drafter=choice.drafter,
            speculation=choice.plan.speculation,
            per_request_length=model.per_request_length,
            metrics_window=self.metrics_window,
            cpu_share=self.engines,
        )
        file = engine.log or "none"
        log.info("%s: loading with drafter %s. Engine log: %s", name, choice.drafter, file)


def _blocked(error: OSError) -> StartError:
    remedy = blocks.remedy(str(error)) or blocks.LAUNCH_REMEDY
    return StartError(Fault("crash", f"cannot launch it: {error}. {remedy}", by_host=True), None)


def _with_hosts_part(fault: Fault, engine: EngineProcess) -> Fault:
    if fault.bad_config or fault.by_host:
        return fault
    if trouble := blocks.remedy(fault.cause) or engine.host_trouble():
        return Fault(fault.reason, f"{fault.cause}. {trouble}", by_host=True)
    return fault


async def _watch_start(
    engine: EngineProcess, name: str, timeout: float, warm: Coroutine[Any, Any, Started]
) -> Started:
    began = time.monotonic()
    warming = asyncio.create_task(warm)
    pending: list[asyncio.Future[Any]] = [warming, engine.fault]
    try:
        while not any(future.done() for future in pending):
            elapsed = time.monotonic() - began
            if elapsed >= timeout:
                raise StartError(_too_late(timeout, await engine.downloading()), engine.log)
            if elapsed >= _PROGRESS_SECONDS:
                if download := await engine.downloading():
                    doing = f"{download}. Later starts read it from the cache"
                else:
                    doing = engine.last_line() or "importing vLLM"
                log.info("%s: loading, %.0f s: %s", name, elapsed, doing)
            # Less often as a long load goes on.
            pause = min(max(_PROGRESS_SECONDS, min(30, elapsed / 5)), timeout - elapsed)
            await asyncio.wait(pending, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
        error = warming.exception() if warming.done() else None
        if engine.fault.done() or (error and await engine.is_lost()):
            raise StartError(engine.fault.result(), engine.log)
        if error:
            raise StartError(Fault("crash", str(error) or repr(error)), engine.log) from error
        return warming.result()
    finally:
        warming.cancel()


def _too_late(timeout: float, download: str | None) -> Fault:
    late = f"not ready within start_timeout ({timeout:g} s)"
    if download:
        remedy = "Raise it, or fetch the model first with `hf download`. Finished files are kept"
        return Fault("stall", f"{late}: it was still {download}. {remedy}")
    return Fault("stall", f"{late}. Raise it if that is short")


async def _warm(
    engine: EngineProcess, name: str, model: Model, choice: Choice, adapters: Adapters
) -> Started:
    await engine.listening()
    log.info("%s: loaded, running the canary prompts", name)
    await canary.run(engine.session, engine.abilities.tasks)
    if not await engine.stats.refresh(60) or not (stats := engine.stats.value):
        raise DraftgateError("the engine stopped answering after its first requests")
    if stats.length.setting == AUTO:
        await engine.set_length(AUTO)  # Starts the gain ratio's window after the canary.
    learned = choice.plan.speculation and choice.plan.speculation.learned
    warnings = (
        installed.version_warning(stats.vllm_version),
        canary.warning(choice.drafter, stats.counters) if learned else None,
        *await adapters.restore(engine.session, model.adapters),
    )
    return Started(engine, tuple(filter(None, warnings)), await engine.cards())
