"""An operator's request for another drafter or length: accepted, or refused with the reason."""

import asyncio
from dataclasses import dataclass, replace
from typing import Literal

from draftgate.config.schema import NONE
from draftgate.drafters.blocking import can_run
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.plan import plan_drafter
from draftgate.speculation.setting import Length, offered
from draftgate.supervisor.commands import Adjust, Swap
from draftgate.supervisor.engine import inputs
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.setup import Choice, Setup


@dataclass
class ChangeDenied(Exception):
    code: Literal["unknown_drafter", "bad_pairing", "busy", "length_not_offered", "nodes_disagree"]
    message: str


async def change(
    fleet: Fleet, supervisor: Supervisor, drafter: str | None, length: Length | None
) -> Swap | None:
    """The swap that was begun, or None if the change needed no restart and is made."""
    declared = [*supervisor.model.drafters, NONE]
    if drafter is not None and drafter not in declared:
        raise ChangeDenied(
            "unknown_drafter",
            f"The config declares no such drafter. The choices: {', '.join(declared)}.",
        )
    now = _require_settled(fleet, supervisor)
    if drafter is None or (drafter == now.choice.drafter and supervisor.status.engine):
        adjust = Adjust(_live_length(supervisor, length), drafter)
        if error := await supervisor.send(adjust).outcome():
            raise ChangeDenied("busy", error)
        return None

    # Read afresh: the checkpoint may have been replaced since start-up.
    model = now.resolved.model
    plan = await asyncio.to_thread(plan_drafter, supervisor.name, model, drafter, CheckpointCache())
    if plan.errors and not (fleet.skip_check and can_run(drafter, plan)):
        raise ChangeDenied("bad_pairing", " ".join(map(str, plan.errors)))
    if not fleet.skip_check and (fault := await asyncio.to_thread(inputs.fault_in, model, plan)):
        raise ChangeDenied("bad_pairing", f"Nothing was changed: {fault}")
    choice = Choice(drafter, plan)
    if length is not None:
        speculation = plan.speculation
        if speculation:
            _require_offered(length, speculation.length, speculation.candidates)
        else:
            _require_offered(length, 0, ())
        choice = choice.with_length(length)
    now = _require_settled(fleet, supervisor)
    if now.resolved.model is not model:
        return await change(fleet, supervisor, drafter, length)
    if mismatch := fleet.peers.mismatch(model, choice):
        raise ChangeDenied("nodes_disagree", f"Nothing was changed: {mismatch}.")
    resolved = replace(now.resolved, plans={**now.resolved.plans, drafter: plan})
    return supervisor.send(Swap(now.choice.drafter, Setup(resolved, choice, drafter, now.devices)))


def _require_settled(fleet: Fleet, supervisor: Supervisor) -> Setup:
    status = supervisor.status
    if supervisor in fleet.claimed or supervisor not in fleet.models.values():
        doing = "being changed by a reload"
    elif status.setup and supervisor.is_settled:
        return status.setup
    elif status.last_swap and status.is_swapping:
        doing = f"swapping to '{status.last_swap.setup.choice.drafter}'"
    else:
        doing = "restarting or stopping" if status.state == "ready" else status.state
    raise ChangeDenied(
        "busy", f"The model is {doing}. Nothing was changed: try again when it is ready."
    )


def _require_offered(length: Length, setting: Length | None, candidates: tuple[int, ...]) -> None:
    if length != setting and length not in (live := offered(candidates)):
        choices = ", ".join(map(str, live)) or f"none, as the length is fixed at {setting}"
        raise ChangeDenied(
            "length_not_offered",
            f"The length {length} is not among this drafter's candidates: {choices}. "
            "Declare others with candidate_lengths in the config.",
        )


def _live_length(supervisor: Supervisor, length: Length | None) -> Length | None:
    """The length to give the engine that runs. None if it has nothing to change."""
    if length is None:
        return None
    if not supervisor.status.engine:
        raise ChangeDenied("busy", "The model has no engine. Select a drafter to start it again.")
    state = supervisor.status.length
    _require_offered(length, state.setting, state.candidates)
    return length if state.candidates else None
