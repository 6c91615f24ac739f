"""Carrying out a new config's differences. A model whose part fails keeps its old settings."""

import asyncio
from collections.abc import Callable

from draftgate.supervisor import changes
from draftgate.supervisor.choice import Choice
from draftgate.supervisor.commands import Adjust, Swap
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.reload.plan import ModelStep, ReloadPlan


async def apply(fleet: Fleet, plan: ReloadPlan, changed: Callable[[], None]) -> dict[str, str]:
    """The errors, by model. `changed` is called whenever the fleet's config has changed."""
    errors: dict[str, str] = {}

    async def carry_out(name: str, step: ModelStep) -> None:
        try:
            if error := await _carry_out(fleet, name, step):
                errors[name] = error
        except changes.ChangeDenied as denied:
            errors[name] = denied.message
        fleet.settle(plan.server)
        changed()

    steps = {name: step for name, step in plan.models.items() if step.action != "keep"}
    leaving = {name: steps.pop(name) for name in list(steps) if steps[name].action == "stop"}
    undo = {
        name: ModelStep(
            "start", fleet.models[name].status.resolved, devices=fleet.held_gpus().get(name)
        )
        for name in leaving
    }
    with fleet.reloading(len(plan.models) - len(leaving)):
        fleet.settle(plan.server)
        changed()
        # These first, since the others may need their GPUs.
        await asyncio.gather(*map(carry_out, leaving, leaving.values()))
        await asyncio.gather(*map(carry_out, steps, steps.values()))
        if not fleet.models:
            await asyncio.gather(*map(carry_out, undo, undo.values()))
            errors |= dict.fromkeys(undo, "it was started again, since no other model did start")
    return errors


async def _carry_out(fleet: Fleet, name: str, step: ModelStep) -> str | None:
    if fleet.draining:
        return "the server is shutting down"
    if step.wanted is None:
        await fleet.remove(name)
        return None
    if step.action == "start":
        error = await fleet.add(step.wanted, step.devices)
        return f"it did not start. Cause: {error}" if error else None
    supervisor, model = fleet.models[name], step.wanted.model
    await supervisor.settled(supervisor.model.hold_timeout)  # A restart or a swap goes first.
    serving = changes.require_settled(supervisor)
    if step.action == "swap":
        choice = Choice(model.drafter, step.wanted.plans[model.drafter])
        return await supervisor.send(
            Swap(serving.drafter, choice, step.wanted, step.devices)
        ).outcome()
    length = None
    if step.action == "set_length":
        length = changes.live_length(
            supervisor, model.drafters[model.drafter].num_speculative_tokens
        )
    return await supervisor.send(Adjust(length, resolved=step.wanted)).outcome()
