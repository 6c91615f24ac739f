"""All the models of a server: checked, started, watched and stopped together."""

import asyncio
import logging
import time
from collections.abc import Callable

from draftgate import installed
from draftgate.config.schema import NONE, Config
from draftgate.drafters.devices import assign_devices, check_devices
from draftgate.drafters.findings import Finding
from draftgate.drafters.plan import name_drafters, plan_drafter
from draftgate.errors import DraftgateError
from draftgate.supervisor import logs, rocm
from draftgate.supervisor.gate import Reason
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
        await self._check()
        tasks = [asyncio.create_task(supervisor.run()) for supervisor in self.models.values()]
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
        gates = [supervisor.gate for supervisor in self.models.values()]
        for gate in gates:
            gate.shut()
        for gate in gates:
            await gate.drained()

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
            supervisor.gate.shut()
            supervisor.gate.interrupt(Reason.SHUTDOWN)

    async def _check(self) -> None:
        if installed.is_rocm_build() and (problem := rocm.device_problem()):
            raise DraftgateError(problem)
        self.config = await asyncio.to_thread(name_drafters, self.config)
        blocking = self._log_findings(check_devices(self.config), overridable=True)
        for name, model in self.config.models.items():
            supervisor = self.models[name]
            supervisor.model, supervisor.selected = model, model.drafter
            drafters = [*model.drafters, NONE]
            plans = (asyncio.to_thread(plan_drafter, name, model, each) for each in drafters)
            supervisor.plans = dict(zip(drafters, await asyncio.gather(*plans), strict=True))
            for drafter, plan in supervisor.plans.items():
                if drafter == model.drafter:
                    runnable = drafter == NONE or plan.speculation is not None
                    blocking += self._log_findings(list(plan.findings), overridable=runnable)
                elif drafter != NONE:
                    for error in plan.errors:
                        log.warning("%s (not selected, so it does not stop the start)", error)
        if blocking:
            override = "" if self.skip_check else "\nIf the check is wrong, add --skip-check."
            raise DraftgateError("the check failed.\n" + "\n".join(map(str, blocking)) + override)

    def _log_findings(self, findings: list[Finding], *, overridable: bool) -> list[Finding]:
        """Log those that do not stop the start, and return those that do."""
        blocking = []
        for finding in findings:
            if finding.level == "error" and not (self.skip_check and overridable):
                blocking.append(finding)
            else:
                log.log(logging.INFO if finding.level == "note" else logging.WARNING, "%s", finding)
        return blocking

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
