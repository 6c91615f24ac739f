"""Carrying out a new config's differences. A model whose part fails keeps its old settings."""

import asyncio
from collections.abc import Callable

from draftgate.supervisor import changes
from draftgate.supervisor.differences import Differences, ModelStep
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.starter import Choice


async def apply(
    fleet: Fleet, differences: Differences, changed: Callable[[], None]
) -> dict[str, str]:
    """The errors, by model. `changed` is called whenever the fleet's config has changed."""
    errors: dict[str, str] = {}

    async def carry_out(name: str, step: ModelStep) -> None:
        try:
            if error := await _carry_out(fleet, name, step):
                errors[name] = error
        except changes.ChangeDenied as denied:
            errors[name] = denied.message
        fleet.settle(differences.server)
        changed()

    steps = {name: step for name, step in differences.models.items() if step.action != "keep"}
    leaving = {name: steps.pop(name) for name in list(steps) if steps[name].action == "stop"}
    undo = {
        name: ModelStep("start", fleet.models[name].resolved, devices=fleet.gpus().get(name))
        for name in leaving
    }
    with fleet.reloading(len(differences.models) - len(leaving)):
        fleet.settle(differences.server)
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
    await _until_settled(supervisor)
    choice = Choice(model.drafter, step.wanted.plans[model.drafter])
    if step.action == "swap":
        swap = supervisor.request_swap(choice, step.wanted, step.devices)
        await swap.done.wait()
        return swap.error
    if step.action == "set_length":
        length = model.drafters[model.drafter].num_speculative_tokens
        await changes.change(supervisor, None, length, skip_check=fleet.skip_check)
    supervisor.adopt(step.wanted)
    return None


async def _until_settled(supervisor: Supervisor) -> None:
    """A restart or a swap that is under way goes first."""
    for _ in range(int(supervisor.model.hold_timeout / 0.1)):
        try:
            changes.require_settled(supervisor)
            return
        except changes.ChangeDenied:
            await asyncio.sleep(0.1)
    changes.require_settled(supervisor)
