"""All the models of a server: checked, started, watched and stopped together."""

import asyncio
import logging
import time
from collections.abc import Callable

from draftgate import installed
from draftgate.config.schema import Config
from draftgate.drafters.devices import assign_devices
from draftgate.drafters.resolved import resolve_config
from draftgate.errors import DraftgateError
from draftgate.supervisor import logs, rocm
from draftgate.supervisor.admission import admit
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
        self._starter = Starter(
            policy,
            logs.log_folder(config.server.log_dir),
            {} if installed.is_cpu_build() else assign_devices(config),
            len(config.models),
            config.server.metrics_window,
        )
        self.models = {
            name: Supervisor(name, model, self._starter, config.server.metrics_window)
            for name, model in config.models.items()
        }
        self.reporters = {
            name: Reporter(supervisor, config.server.log_interval, time.monotonic())
            for name, supervisor in self.models.items()
        }
        self.by_served_name = {
            served: self.models[name]
            for name, model in config.models.items()
            for served in (name, *model.aliases, *model.adapters)
        }
        self._reported: dict[str, StartError] = {}

    async def run(self, on_started: Callable[[], None]) -> None:
        """Until cancelled. Raises when the check fails, or when no model is left."""
        if installed.is_rocm_build() and (problem := rocm.device_problem()):
            raise DraftgateError(problem)
        # Only now: the hub may be slow, and the gateway answers meanwhile.
        resolved = await asyncio.to_thread(resolve_config, self.config)
        self.config = resolved.config
        admit(resolved, skip_check=self.skip_check)
        tasks = [asyncio.create_task(m.run(resolved.models[m.name])) for m in self.models.values()]
        try:
            while True:
                done, _ = await asyncio.wait(tasks, timeout=_TICK)
                for task in done:
                    task.result()
                self._report_failures()
                for reporter in self.reporters.values():
                    reporter.tick(time.monotonic())
                if not self.started and all(m.state != "starting" for m in self.models.values()):
                    self.started = True
                    on_started()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def refresh(self, patience: float) -> None:
        """Bring the counts up to date, as far as the engines answer in time."""
        engines = filter(None, (supervisor.engine for supervisor in self.models.values()))
        await asyncio.gather(*(engine.stats.refresh(patience) for engine in engines))

    async def drain(self) -> None:
        self.draining = True
        for supervisor in self.models.values():
            supervisor.shut()
        for supervisor in self.models.values():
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
            fatal = DraftgateError("\n".join(lines))
            fatal.exit_status = 2 if mistyped else 1
            raise fatal
        for name, error in failed.items():
            if self._reported.get(name) is not error:
                log.error("%s could not be started, the other models go on: %s", name, error)
        self._reported = failed
