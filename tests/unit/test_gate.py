"""The gate by itself, before engines that are no more than a name and a fault."""

import asyncio
from types import SimpleNamespace

import pytest

from draftgate.config.schema import Model
from draftgate.supervisor.admission.gate import Gate
from draftgate.supervisor.admission.quarantine import Quarantine, Quarantined
from draftgate.supervisor.engine.diagnosis import Fault


def reopen(gate):
    gate.open(engine := SimpleNamespace(drafter="d", fault=asyncio.Future()))
    return engine


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def request(gate, key, inside):
    """Tries until an engine has answered. `inside` gets a future by which one does, or fails."""
    with gate.ticket(key, "", urgent=False) as ticket:
        while not ticket.answered:
            async with ticket.attempt():
                await gate.admit(ticket, again=True)
                inside[key] = asyncio.Future()
                ticket.answered = await inside[key]


async def crash(gate, engine, inside, by_host=False):
    engine.fault.set_result(Fault("crash", "", by_host=by_host))
    gate.hold()
    while inside:
        inside.popitem()[1].set_result(False)
    await gate.drained()
    engine = reopen(gate)
    await settle()
    return engine


@pytest.mark.parametrize(
    ("by_host", "failures", "convicted"), [(False, 2, True), (True, 4, False), (True, 5, True)]
)
async def test_a_lone_request_is_convicted_much_later_if_the_failures_are_the_hosts(
    by_host, failures, convicted
):
    gate, inside = Gate("m", Model(model="m"), asleep=bool), {}
    engine, task = reopen(gate), asyncio.create_task(request(gate, "a", inside))
    await settle()
    for _ in range(failures):
        engine = await crash(gate, engine, inside, by_host)
    if not convicted:
        inside["a"].set_result(True)
    for key in ("its first send", "a copy"):
        [outcome] = await asyncio.gather(task, return_exceptions=True)
        assert isinstance(outcome, Quarantined) == convicted, key
        task = asyncio.create_task(request(gate, "a", inside)) if convicted else task


async def test_of_many_held_requests_only_the_one_whose_turn_it_is_wakes(monkeypatch):
    gate, inside, looks = Gate("m", Model(model="m"), asleep=bool), {}, []
    engine = reopen(gate)
    tasks = [asyncio.create_task(request(gate, key, inside)) for key in range(500)]
    await settle()
    await crash(gate, engine, inside)
    monkeypatch.setattr(Quarantine, "require_innocent", lambda _, t, tried: looks.append(t.key))
    entered = []
    for _ in range(20):
        [(key, answer)] = inside.items()
        entered.append(key)
        inside.clear()
        answer.set_result(True)
        await settle()
    await asyncio.sleep(0.2)
    assert looks == [*entered[1:], *inside] and len(set(entered)) == 20
    for task in tasks:
        task.cancel()
