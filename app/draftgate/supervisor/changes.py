"""An operator's request for another drafter or length: accepted, or refused with the reason."""

import asyncio
from dataclasses import dataclass
from typing import Literal

from draftgate.config.schema import NONE
from draftgate.drafters.plan import plan_drafter
from draftgate.errors import DraftgateError
from draftgate.speculation.setting import Length as Length
from draftgate.speculation.setting import offered
from draftgate.supervisor.admission import can_run
from draftgate.supervisor.model import Supervisor, Swap
from draftgate.supervisor.starter import Choice, with_length


@dataclass
class ChangeDenied(Exception):
    code: Literal["unknown_drafter", "bad_pairing", "busy", "length_not_offered", "nodes_disagree"]
    message: str


async def change(
    supervisor: Supervisor, drafter: str | None, length: Length | None, *, skip_check: bool
) -> Swap | None:
    """The swap that was begun, or None if the change needed no restart and is made."""
    declared = [*supervisor.model.drafters, NONE]
    if drafter is not None and drafter not in declared:
        raise ChangeDenied(
            "unknown_drafter",
            f"The config declares no such drafter. The choices: {', '.join(declared)}.",
        )
    serving = require_settled(supervisor)
    if drafter is None or (drafter == serving.drafter and supervisor.engine):
        if length is not None:
            await _set_length(supervisor, length)
        if drafter:
            supervisor.keep_drafter()
        return None

    # Read afresh: the checkpoint may have been replaced since start-up.
    plan = await asyncio.to_thread(plan_drafter, supervisor.name, supervisor.model, drafter)
    if plan.errors and not (skip_check and can_run(drafter, plan)):
        raise ChangeDenied("bad_pairing", " ".join(map(str, plan.errors)))
    choice = Choice(drafter, plan)
    if length is not None:
        speculation = plan.speculation
        if speculation:
            _require_offered(length, speculation.length, speculation.candidates)
        else:
            _require_offered(length, 0, ())
        choice = with_length(choice, length)
    require_settled(supervisor)
    if objection := supervisor.objection(supervisor.model, choice):
        raise ChangeDenied("nodes_disagree", f"Nothing was changed: {objection}.")
    return supervisor.request_swap(choice)


def require_settled(supervisor: Supervisor) -> Choice:
    swap = supervisor.last_swap
    if swap and not swap.done.is_set():
        doing = f"swapping to '{swap.choice.drafter}'"
    elif supervisor.choice and (supervisor.gate.is_open or supervisor.state == "failed"):
        return supervisor.choice
    else:
        doing = "restarting or stopping" if supervisor.state == "ready" else supervisor.state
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


async def _set_length(supervisor: Supervisor, length: Length) -> None:
    if not (engine := supervisor.engine):
        raise ChangeDenied("busy", "The model has failed. Select a drafter to start it again.")
    state = supervisor.length
    _require_offered(length, state.setting, state.candidates)
    if not state.candidates:
        return
    try:
        await engine.set_length(length)
    except DraftgateError as error:
        raise ChangeDenied("busy", f"The length was not changed: {error}.") from error
    if supervisor.choice and supervisor.choice.drafter == engine.drafter:
        supervisor.remember_length(length)


Refused = ChangeDenied  # The released name.
