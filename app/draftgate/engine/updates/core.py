"""Runs in EngineCore, between two steps: has all of its workers carry out an order."""

from typing import Any

from draftgate.engine.length import readings
from draftgate.engine.updates.worker import handle
from draftgate.messages.updates import HeadOrder, HeadReport, combined

_CONNECTOR = "a KV connector would bring in the head's cache from other weights"
_RAY = "workers that Ray starts may not have draftgate"


def carry_out(core: Any, text: str) -> str:
    report = _carry_out(core, HeadOrder.model_validate_json(text))
    return report.model_copy(update=core.scheduler.steering.turn_facts()).model_dump_json()


def _carry_out(core: Any, order: HeadOrder) -> HeadReport:
    steering = core.scheduler.steering
    if readings.has_kv_connector(core.scheduler):
        return HeadReport(obstacle=_CONNECTOR)
    if readings.runs_on_ray(core.scheduler):
        return HeadReport(obstacle=_RAY)
    if obstacle := steering.prepare_turns():
        return HeadReport(obstacle=obstacle)
    if order.verb == "report":
        return HeadReport()
    if core.is_sleeping():  # The head's memory may be unmapped.
        return HeadReport(waits=True)
    report = combined(core.collective_rpc(handle, args=(order,)))
    if order.verb != "read" and not (report.obstacle or report.error):
        steering.begin_turn(order.revision, on_trial=order.verb == "try")
    return report
