"""Carrying out a reload: afterwards the file's state serves, or the state before it does."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from draftgate.supervisor.commands import Adjust, Park, Swap
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.reload.plan import ReloadPlan
from draftgate.supervisor.reload.step import Step
from draftgate.supervisor.setup import Setup

_SHUTTING_DOWN = "the server is shutting down"


class Transaction:
    def __init__(self, fleet: Fleet, plan: ReloadPlan) -> None:
        self._fleet, self._plan = fleet, plan
        self.errors: dict[str, str] = {}
        """By model, why the file's state does not serve."""
        self.unrestored: dict[str, str] = {}
        """By model, why the state before it does not either."""
        self._before = {each: each.status for each in fleet.models.values()}
        self._lost_before = {each: set(each.kept.adapters.lost) for each in self._before}
        self._added: dict[str, Supervisor] = {}
        self._changed: list[Step] = []
        self._parked = [step for step in self._steps("stop", "swap") if self._is_in_the_way(step)]

    async def run(self, committed: Callable[[], None]) -> None:
        fleet, steps = self._fleet, self._steps
        fleet.launcher.share_cores(len(self._plan.config.models))
        await self._each(steps("update", "set_length"), self._adjust)
        await self._each(self._parked, self._park)
        await self._each(steps("swap", "start"), self._start)
        if self.errors:
            fleet.launcher.share_cores(len(fleet.models))
            await self._undo()
            return
        kept = {s.name: s.supervisor for s in self._plan.steps if s.supervisor and s.setup}
        models = {name: (kept | self._added)[name] for name in self._plan.config.models}
        for supervisor in models.values():
            supervisor.kept.adapters.forget_overruled()
        fleet.commit(self._plan.config, models)
        committed()
        await asyncio.gather(*(fleet.remove(_supervisor(step)) for step in steps("stop")))

    def _steps(self, *actions: str) -> list[Step]:
        return [step for step in self._plan.steps if step.action in actions]

    def _is_in_the_way(self, step: Step) -> bool:
        """Whether another model may need the memory that this one gives up."""
        if step.action == "swap" and "devices" not in step.changed:
            return False
        others = (each.setup for each in self._steps("start", "swap") if each is not step)
        own = _supervisor(step).status.setup
        return any(self._fleet.gpus.may_share(own, other) for other in others if own and other)

    async def _each(
        self, steps: Iterable[Step], work: Callable[[Step], Awaitable[str | None]]
    ) -> None:
        async def carry_out(step: Step) -> None:
            if error := _SHUTTING_DOWN if self._fleet.draining else await work(step):
                self.errors[step.name] = error

        if not self.errors:
            await asyncio.gather(*map(carry_out, steps))

    async def _adjust(self, step: Step) -> str | None:
        setup = _setup(step)
        length = setup.choice.length if step.action == "set_length" else None
        command = Adjust(length, setup.selected, setup.resolved)
        return self._noted(step, await _supervisor(step).send(command).outcome())

    async def _park(self, step: Step) -> str | None:
        command = Park(forces=step.action == "stop")
        return self._noted(step, await _supervisor(step).send(command).outcome())

    async def _start(self, step: Step) -> str | None:
        if supervisor := step.supervisor:
            command = Swap(supervisor.status.drafter, _setup(step))
            return self._noted(step, await supervisor.send(command).outcome())
        added = self._added[step.name] = self._fleet.add(_setup(step))
        await self._fleet.news.until(lambda: added.status.state != "starting")
        if added.status.has_served:
            return None
        return f"it did not start. Cause: {added.status.last_error}"

    def _noted(self, step: Step, error: str | None) -> str | None:
        if not error and step not in self._changed:
            self._changed.append(step)
        return error

    async def _undo(self) -> None:
        if self._fleet.draining:
            return
        moved = (_supervisor(step) for step in self._parked if step in self._changed)
        await asyncio.gather(
            *map(self._fleet.remove, self._added.values()),
            *(each.send(Park(forces=True)).outcome() for each in moved),
        )
        await asyncio.gather(*map(self._put_back, self._changed))
        for step in self._steps("swap", "stop"):
            supervisor = _supervisor(step)
            before, now = self._before[supervisor], supervisor.status
            if before.is_up and not (now.engine and _serves_alike(now.setup, before.setup)):
                serving = f"the drafter '{now.drafter}'" if now.engine else "nothing"
                self.unrestored[supervisor.name] = (
                    f"{serving} serves now, since it did not come back as it was: "
                    f"{now.last_error or 'its files were replaced, and no copy was kept'}"
                )
            elif supervisor.kept.adapters.lost.keys() - self._lost_before[supervisor]:
                self.unrestored[supervisor.name] = "; ".join(supervisor.kept.adapters.warnings)

    async def _put_back(self, step: Step) -> None:
        supervisor = _supervisor(step)
        before = self._before[supervisor].setup
        assert before
        if step.action in ("update", "set_length"):
            await supervisor.send(Adjust(None, before.selected, before.resolved)).outcome()
            if step.action == "set_length":
                await self._fleet.news.until(lambda: supervisor.is_idle)
                await supervisor.send(Adjust(before.choice.length)).outcome()
        # One that had failed and has merely come to life stays so.
        elif supervisor.status.state != "failed" and (step.changed or step in self._parked):
            back = Swap(supervisor.status.drafter, before, is_change=False, forces=True)
            await supervisor.send(back).outcome()


def _serves_alike(now: Setup | None, before: Setup | None) -> bool:
    def essence(setup: Setup | None) -> object:
        return setup and (setup.choice, {p: f.stamp for p, f in (setup.files or {}).items()})

    return essence(now) == essence(before)


def _supervisor(step: Step) -> Supervisor:
    assert step.supervisor
    return step.supervisor


def _setup(step: Step) -> Setup:
    assert step.setup
    return step.setup
