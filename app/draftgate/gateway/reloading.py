"""Reading the config file and the keys again, on SIGHUP or by the admin route."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from draftgate.config.keys import Keys
from draftgate.config.schema import Config
from draftgate.drafters.resolved import resolve_config
from draftgate.errors import DraftgateError
from draftgate.gateway import views
from draftgate.gateway.errors import ApiError
from draftgate.supervisor.admission import admit
from draftgate.supervisor.differences import Differences, compare
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.reload import apply

log = logging.getLogger(__name__)


class Reread(NamedTuple):
    config: Config
    keys: Keys
    overruled: tuple[str, ...] = ()


Reader = Callable[[], Reread]


class Reloader:
    def __init__(self, fleet: Fleet, keys: Keys, read: Reader | None = None) -> None:
        self.last: views.ReloadView | None = None
        self.worked = True
        """Of the last reload that has ended."""
        self.on_change: list[Callable[[], None]] = []
        self._fleet, self._keys, self._read = fleet, keys, read
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def on_signal(self) -> None:
        """One that comes during a start or a reload is carried out after it."""

        async def reload() -> None:
            while not self._fleet.started:
                await asyncio.sleep(0.2)
            await self._run(asyncio.get_running_loop().create_future())

        if len(self._tasks) < 2:
            self._keep(asyncio.create_task(reload()))

    async def dry_run(self) -> views.ReloadView:
        self._require_idle()
        return _view(*await self._prepare(), "planned")

    async def reload(self, *, wait: bool) -> views.ReloadView:
        """It goes on if the caller leaves. Without `wait`, engines may still be starting."""
        self._require_idle()
        begun: asyncio.Future[views.ReloadView | ApiError]
        begun = asyncio.get_running_loop().create_future()
        self._keep(task := asyncio.create_task(self._run(begun)))
        if isinstance(view := await asyncio.shield(begun), ApiError):
            raise view
        if wait or not any(each.action in ("start", "stop", "swap") for each in view.models):
            await asyncio.wait([task])
        return view

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _require_idle(self) -> None:
        if self._tasks or not self._fleet.started or self._fleet.draining:
            message = "The server is starting, stopping or reloading. Try again when that is over."
            raise ApiError(409, "busy", message, headers={"Retry-After": "5"})

    async def _prepare(self) -> tuple[Differences, Reread]:
        if self._read is None:
            message = "The server was started with no config file, so there is nothing to reload."
            raise ApiError(
                409, "no_config_file", f"{message} Start it with --config, to reload its keys too."
            )
        try:
            read = await asyncio.to_thread(self._read)
            resolved = await asyncio.to_thread(resolve_config, read.config)
            admit(resolved, skip_check=self._fleet.skip_check)
            return await compare(self._fleet, resolved), read
        except DraftgateError as error:
            raise ApiError(422, "bad_config", f"Nothing was changed: {error}") from None

    async def _run(self, begun: "asyncio.Future[views.ReloadView | ApiError]") -> None:
        async with self._lock:
            view = self.last = views.ReloadView(outcome="running", time=time.time())
            # Stands unless a better cause takes its place.
            errors = ["It was cut short. The server's log says why."]
            try:
                differences, read = await self._prepare()
                view = self.last = _view(differences, read, "running")
                begun.set_result(view)
                errors = await self._apply(differences, read.keys, view)
            except ApiError as error:
                errors = [str(error)]
                begun.set_result(error)
            except Exception:
                log.exception("The reload was cut short")
            finally:
                view.outcome, view.error = "failed" if errors else "done", "\n".join(errors) or None
                self.worked = not errors
                if not begun.done():
                    begun.set_result(ApiError(500, "internal_error", errors[0]))
            if errors:
                log.error("Reload failed. %s", view.error)
            else:
                log.info("Reload done")

    async def _apply(
        self, differences: Differences, keys: Keys, view: views.ReloadView
    ) -> list[str]:
        said = (f"{each.name}: {each.action}" for each in view.models)
        log.info("Reloading. %s", ", ".join(said))
        if differences.needs_restart:
            names = ", ".join(view.needs_restart)
            log.warning("These keep their values until the server is restarted: %s", names)
        if view.overruled:
            log.warning("Flags or variables beat these in the file: %s", ", ".join(view.overruled))
        self._keys.api.replace(keys.api)
        self._keys.admin.replace(keys.admin)
        errors = await apply(self._fleet, differences, self._changed)
        for each in view.models:
            each.error = errors.get(each.name)
        return [f"{name}: {error}" for name, error in errors.items()]

    def _changed(self) -> None:
        for follow in self.on_change:
            follow()


def _view(differences: Differences, read: Reread, outcome: views.ReloadOutcome) -> views.ReloadView:
    return views.ReloadView(
        outcome=outcome,
        time=time.time(),
        models=[
            views.ModelChange(name=name, action=each.action, changed=list(each.changed))
            for name, each in differences.models.items()
        ],
        applied=[f"server.{key}" for key in differences.server],
        needs_restart=[f"server.{key}" for key in differences.needs_restart],
        overruled=list(read.overruled),
    )
