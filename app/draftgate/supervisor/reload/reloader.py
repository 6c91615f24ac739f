"""Reading the config file and the keys again, on SIGHUP or by the admin route."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from draftgate.config.keys import Keys
from draftgate.config.schema import Config, Tenant
from draftgate.drafters.blocking import admit
from draftgate.drafters.resolved import ResolvedConfig, resolve_config
from draftgate.errors import DraftgateError
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.reload.keys import KeySources
from draftgate.supervisor.reload.plan import ReloadPlan, compare
from draftgate.supervisor.reload.report import ModelChange, ReloadOutcome, ReloadReport
from draftgate.supervisor.reload.step import Disk
from draftgate.supervisor.reload.transaction import Transaction

log = logging.getLogger(__name__)

_QUICK_SECONDS = 10
_UNCHANGED = "Nothing was changed: {}"


class Reread(NamedTuple):
    config: Config
    api_keys: tuple[str, ...]
    """From `api_key` in a flat file, or from the flag."""
    overruled: tuple[str, ...] = ()


Reader = Callable[[], Reread]


@dataclass
class ReloadDenied(Exception):
    code: Literal["busy", "no_config_file", "bad_config", "internal_error"]
    message: str


class Reloader:
    def __init__(self, fleet: Fleet, keys: Keys, read: Reader | None) -> None:
        self.last: ReloadReport | None = None
        self.worked = True
        """Of the last reload that has ended."""
        self.on_change: list[Callable[[], None]] = []
        self._fleet, self._read = fleet, read
        self.keys = KeySources(keys, lambda: fleet.config)
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def on_signal(self) -> None:
        """One that comes during a start or a reload is carried out after it."""

        async def reload() -> None:
            await self._read_keys()
            await self._fleet.news.until(lambda: self._fleet.started)
            await self._run(asyncio.get_running_loop().create_future())

        if len(self._tasks) < 2:
            self._keep(asyncio.create_task(reload()))

    async def dry_run(self) -> ReloadReport:
        self._require_idle()
        read, resolved = await self._prepare()
        return self._report(await self._compare(resolved), read, "planned")

    async def reload(self, *, wait: bool) -> ReloadReport:
        """It goes on if the caller leaves. Without `wait`, engines may still be starting."""
        await self._read_keys()
        self._require_idle()
        begun: asyncio.Future[ReloadReport | ReloadDenied]
        begun = asyncio.get_running_loop().create_future()
        self._keep(task := asyncio.create_task(self._run(begun)))
        if isinstance(report := await asyncio.shield(begun), ReloadDenied):
            raise report
        is_quick = not any(each.action in ("start", "stop", "swap") for each in report.models)
        await asyncio.wait([task], timeout=None if wait else _QUICK_SECONDS * is_quick)
        return report

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _require_idle(self) -> None:
        if self._tasks or not self._fleet.started or self._fleet.draining:
            message = "The server is starting, stopping or reloading. Try again when that is over."
            raise ReloadDenied("busy", message)

    async def _read_keys(self) -> None:
        """First of all, and also while another reload runs."""
        await self.keys.read_files()
        with contextlib.suppress(DraftgateError):  # The reload itself will say so.
            if self._read:
                self.keys.take((await asyncio.to_thread(self._read)).api_keys)

    async def _prepare(self) -> tuple[Reread, ResolvedConfig]:
        if self._read is None:
            message = "The server was started with no config file, so there is nothing to reload."
            raise ReloadDenied(
                "no_config_file", message + " Its key files were read." * bool(self.keys.files)
            )
        try:
            read = await asyncio.to_thread(self._read)
            self.keys.require_a_guard(read.api_keys)
            resolved = await asyncio.to_thread(resolve_config, read.config)
            admit(resolved, skip_check=self._fleet.skip_check)
        except DraftgateError as error:
            raise ReloadDenied("bad_config", _UNCHANGED.format(error)) from None
        return read, resolved

    async def _compare(self, resolved: ResolvedConfig) -> ReloadPlan:
        running = [s for each in self._fleet.models.values() if (s := each.status.setup)]
        disk = await asyncio.to_thread(Disk, running, resolved)
        try:
            return compare(self._fleet, resolved, disk)
        except DraftgateError as error:
            raise ReloadDenied("bad_config", _UNCHANGED.format(error)) from None

    async def _run(self, begun: "asyncio.Future[ReloadReport | ReloadDenied]") -> None:
        async with self._lock:
            report = self.last = ReloadReport(outcome="running", time=time.time())
            try:
                read, resolved = await self._prepare()
                plan = await self._compare(resolved)
                report = self.last = self._report(plan, read, "running")
                begun.set_result(report)
                with self._fleet.reloading(plan.config):
                    self._end_capture(plan)
                    await self._apply(await self._at_its_turn(plan, resolved), report)
            except ReloadDenied as error:
                report.error, report.serving = error.message, "before"
                if not begun.done():
                    begun.set_result(error)
            except Exception:
                log.exception("The reload was cut short")
            finally:
                if not report.serving:
                    why = "is shutting down" if self._fleet.draining else "has logged why"
                    report.error = f"It was cut short. The server {why}."
                self.worked = report.error is None
                report.outcome = "done" if self.worked else "failed"
                if not begun.done():
                    begun.set_result(ReloadDenied("internal_error", str(report.error)))
            if report.error:
                log.error("Reload failed. %s", report.error)
            else:
                log.info("Reload done")

    def _end_capture(self, plan: ReloadPlan) -> None:
        """That holds, whatever becomes of the rest."""
        fleet = self._fleet
        models = dict(fleet.config.models)
        for step in plan.steps:
            if step.supervisor and not (step.setup and step.setup.resolved.model.capture):
                name = step.supervisor.name
                models[name] = models[name].model_copy(update={"capture": None})
        tenants = dict(fleet.config.tenants)
        for name in (name for name, each in plan.config.tenants.items() if not each.capture):
            tenants[name] = tenants.get(name, Tenant()).model_copy(update={"capture": False})
        fleet.commit(
            fleet.config.model_copy(update={"models": models, "tenants": tenants}), fleet.models
        )
        self._changed()

    async def _at_its_turn(self, plan: ReloadPlan, resolved: ResolvedConfig) -> ReloadPlan:
        """A swap or a restart goes first, and may change what there is to do."""
        fleet = self._fleet
        while True:
            needed = [s.supervisor for s in plan.steps if s.supervisor and s.action != "keep"]
            fleet.claimed.update(needed)
            if not (busy := [each for each in needed if not each.is_idle]):
                return plan
            first = busy[0]
            if not await fleet.news.until(lambda: first.is_idle, first.gate.hold_timeout):  # noqa: B023
                still = f"{first.name} was still {first.status.state} after its hold_timeout"
                raise ReloadDenied("busy", _UNCHANGED.format(f"{still}. Try again."))
            plan = await self._compare(resolved)

    async def _apply(self, plan: ReloadPlan, report: ReloadReport) -> None:
        report.models = _changes(plan)
        log.info("Reloading. %s", ", ".join(f"{s.name}: {s.action}" for s in plan.steps))
        if plan.needs_restart:
            names = ", ".join(report.needs_restart)
            log.warning("These keep their values until the server is restarted: %s", names)
        if report.overruled:
            log.warning(
                "Flags or variables beat these in the file: %s", ", ".join(report.overruled)
            )
        await (done := Transaction(self._fleet, plan)).run(self._changed)
        if not done.errors:
            report.serving = "file"
            self.keys.warn_of_keyless()
            return
        for each in report.models:
            each.error = done.errors.get(each.name)
        report.serving, report.applied = "neither" if done.unrestored else "before", []
        but = f", except for {', '.join(done.unrestored)}" * bool(done.unrestored)
        causes = (
            f"{name}: {why}" for name, why in (*done.errors.items(), *done.unrestored.items())
        )
        report.error = "\n".join([f"The state before the reload serves{but}.", *causes])

    def _report(self, plan: ReloadPlan, read: Reread, outcome: ReloadOutcome) -> ReloadReport:
        has_new_rules = plan.config.tenants != self._fleet.config.tenants
        return ReloadReport(
            outcome=outcome,
            time=time.time(),
            models=_changes(plan),
            applied=[f"server.{key}" for key in plan.applied] + ["tenants"] * has_new_rules,
            needs_restart=[f"server.{key}" for key in plan.needs_restart],
            overruled=list(read.overruled),
            warnings=self.keys.warnings(plan.config),
        )

    def _changed(self) -> None:
        for follow in self.on_change:
            follow()


def _changes(plan: ReloadPlan) -> list[ModelChange]:
    return [
        ModelChange(
            name=step.name,
            action=step.action,
            changed=list(step.changed),
            renamed_from=step.supervisor.name
            if step.supervisor and "name" in step.changed
            else None,
        )
        for step in plan.steps
    ]
