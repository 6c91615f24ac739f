"""Reading the config file and the keys again, on SIGHUP or by the admin route."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from draftgate.config.keys import Keys
from draftgate.config.schema import Config
from draftgate.drafters.blocking import admit
from draftgate.drafters.resolved import resolve_config
from draftgate.errors import DraftgateError
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.reload.apply import apply
from draftgate.supervisor.reload.plan import ReloadPlan, compare
from draftgate.supervisor.reload.report import ModelChange, ReloadOutcome, ReloadReport

log = logging.getLogger(__name__)


class Reread(NamedTuple):
    config: Config
    keys: Keys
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
        self._fleet, self._keys, self._read = fleet, keys, read
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def on_signal(self) -> None:
        """One that comes during a start or a reload is carried out after it."""

        async def reload() -> None:
            await self._fleet.until_started()
            await self._run(asyncio.get_running_loop().create_future())

        if len(self._tasks) < 2:
            self._keep(asyncio.create_task(reload()))

    async def dry_run(self) -> ReloadReport:
        self._require_idle()
        return _report(*await self._prepare(), "planned")

    async def reload(self, *, wait: bool) -> ReloadReport:
        """It goes on if the caller leaves. Without `wait`, engines may still be starting."""
        self._require_idle()
        begun: asyncio.Future[ReloadReport | ReloadDenied]
        begun = asyncio.get_running_loop().create_future()
        self._keep(task := asyncio.create_task(self._run(begun)))
        if isinstance(report := await asyncio.shield(begun), ReloadDenied):
            raise report
        if wait or not any(each.action in ("start", "stop", "swap") for each in report.models):
            await asyncio.wait([task])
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

    async def _prepare(self) -> tuple[ReloadPlan, Reread]:
        if self._read is None:
            message = "The server was started with no config file, so there is nothing to reload."
            raise ReloadDenied(
                "no_config_file", f"{message} Start it with --config, to reload its keys too."
            )
        try:
            read = await asyncio.to_thread(self._read)
            resolved = await asyncio.to_thread(resolve_config, read.config)
            admit(resolved, skip_check=self._fleet.skip_check)
            return await compare(self._fleet, resolved), read
        except DraftgateError as error:
            raise ReloadDenied("bad_config", f"Nothing was changed: {error}") from None

    async def _run(self, begun: "asyncio.Future[ReloadReport | ReloadDenied]") -> None:
        async with self._lock:
            report = self.last = ReloadReport(outcome="running", time=time.time())
            # Stands unless a better cause takes its place.
            errors = ["It was cut short. The server's log says why."]
            try:
                plan, read = await self._prepare()
                report = self.last = _report(plan, read, "running")
                begun.set_result(report)
                errors = await self._apply(plan, read.keys, report)
            except ReloadDenied as error:
                errors = [error.message]
                begun.set_result(error)
            except Exception:
                log.exception("The reload was cut short")
            finally:
                report.outcome, report.error = (
                    "failed" if errors else "done",
                    "\n".join(errors) or None,
                )
                self.worked = not errors
                if not begun.done():
                    begun.set_result(ReloadDenied("internal_error", errors[0]))
            if errors:
                log.error("Reload failed. %s", report.error)
            else:
                log.info("Reload done")

    async def _apply(self, plan: ReloadPlan, keys: Keys, report: ReloadReport) -> list[str]:
        said = (f"{each.name}: {each.action}" for each in report.models)
        log.info("Reloading. %s", ", ".join(said))
        if plan.needs_restart:
            names = ", ".join(report.needs_restart)
            log.warning("These keep their values until the server is restarted: %s", names)
        if report.overruled:
            log.warning(
                "Flags or variables beat these in the file: %s", ", ".join(report.overruled)
            )
        self._keys.api.replace(keys.api)
        self._keys.admin.replace(keys.admin)
        errors = await apply(self._fleet, plan, self._changed)
        for each in report.models:
            each.error = errors.get(each.name)
        return [f"{name}: {error}" for name, error in errors.items()]

    def _changed(self) -> None:
        for follow in self.on_change:
            follow()


def _report(plan: ReloadPlan, read: Reread, outcome: ReloadOutcome) -> ReloadReport:
    return ReloadReport(
        outcome=outcome,
        time=time.time(),
        models=[
            ModelChange(name=name, action=each.action, changed=list(each.changed))
            for name, each in plan.models.items()
        ],
        applied=[f"server.{key}" for key in plan.server],
        needs_restart=[f"server.{key}" for key in plan.needs_restart],
        overruled=list(read.overruled),
    )
