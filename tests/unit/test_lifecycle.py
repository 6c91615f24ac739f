"""A model's state has one writer, which takes commands in order."""

import asyncio
import dataclasses
from types import SimpleNamespace

import pytest

from draftgate.config.schema import Model, Server
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.resolved import resolve_model
from draftgate.messages.launch import Abilities
from draftgate.supervisor.commands import Adjust, Swap
from draftgate.supervisor.engine.diagnosis import Fault
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.policy import Policy
from draftgate.supervisor.restarts import RestartPolicy
from draftgate.supervisor.setup import Setup
from draftgate.supervisor.status import IllegalChange, check_change
from draftgate.waiting import Notifier
from tests.faults.support import DRAFTERS, TARGET

RESOLVED = resolve_model("m", Model(model=TARGET, drafters=DRAFTERS), CheckpointCache())


class Launcher:
    """Notes what it is asked. Its engines take a length only once `answers` is set."""

    settings = Server()

    def __init__(self):
        self.calls, self.answers = [], asyncio.Event()

    async def start(self, owner, setup, loaded, kept):
        choice = setup.choice

        async def set_length(length):
            self.calls.append(length)
            await self.answers.wait()

        self.calls.append(choice.drafter)
        stats = SimpleNamespace(refresh=lambda _: asyncio.sleep(0), value=None)
        abilities = Abilities(tasks=(), routes=frozenset())
        client = SimpleNamespace(set_length=set_length, stats=stats, abilities=abilities)
        fields = {
            "drafter": choice.drafter,
            "log": None,
            "begin_service": lambda *given: given[-1].close(),
        }
        return SimpleNamespace(client=client, fault=asyncio.Future(), **fields), setup, ()

    async def stop(self, engine, gently):
        self.calls.append("stop")


@pytest.fixture
async def running():
    launcher, news = Launcher(), Notifier()
    supervisor = Supervisor(
        "m", RESOLVED.model, launcher, RestartPolicy(Policy(first_backoff=0)), news
    )
    task = asyncio.create_task(supervisor.run(Setup.of(RESOLVED, None)))
    await news.until(lambda: supervisor.is_settled)
    yield SimpleNamespace(supervisor=supervisor, launcher=launcher, task=task, news=news)
    task.cancel()


def swap_to(drafter):
    return Swap("first", Setup.of(RESOLVED, None, drafter))


def test_an_illegal_change_of_state_says_what_was_expected_and_what_came():
    check_change("m", "failed", "swapping")
    with pytest.raises(IllegalChange) as raised:
        check_change("m", "failed", "ready")
    assert str(raised.value) == "m is 'failed': expected 'swapping' or 'stopped', but got 'ready'"
    with pytest.raises(IllegalChange, match="expected no change, but got 'ready'"):
        check_change("m", "stopped", "ready")


async def test_nobody_else_can_write_to_a_supervisor(running):
    supervisor = running.supervisor
    with pytest.raises(dataclasses.FrozenInstanceError):
        supervisor.status.state = "failed"
    with pytest.raises(AttributeError):
        supervisor.status = None
    with pytest.raises(IllegalChange, match="send it a command"):
        supervisor._adopt(Setup.of(RESOLVED, None))


async def test_commands_are_carried_out_one_at_a_time_in_order(running):
    supervisor, launcher = running.supervisor, running.launcher
    commands = [Adjust(1), swap_to("second"), Adjust(3), Adjust(resolved=RESOLVED)]
    for command in commands:
        supervisor.send(command)
    assert supervisor.status.last_swap is commands[1] and not supervisor.is_settled
    await asyncio.sleep(0.05)
    assert launcher.calls == ["first", 1]
    launcher.answers.set()
    assert [await command.outcome() for command in commands] == [None] * 4
    assert launcher.calls == ["first", 1, "stop", "second", 3]
    assert supervisor.status.choice.plan.speculation.length == 3 and supervisor.is_settled


async def test_an_engine_that_fails_under_a_command_is_restarted_without_waiting_for_it(running):
    supervisor, engine = running.supervisor, running.supervisor.status.engine
    command = supervisor.send(Adjust(1))
    await asyncio.sleep(0.05)
    engine.fault.set_result(Fault("stall", "stuck"))
    assert "did not answer" in await command.outcome()
    await running.news.until(lambda: supervisor.is_settled)
    assert supervisor.status.restarts["stall"] == 1
    assert supervisor.status.choice.plan.speculation.length == 2


async def test_a_frozen_engines_length_does_not_hold_up_its_swap_and_changes_nothing(
    running, monkeypatch
):
    monkeypatch.setattr("draftgate.supervisor.model._PATIENCE_IN_A_QUEUE", 0.01)
    supervisor = running.supervisor
    changed = dataclasses.replace(
        RESOLVED, model=RESOLVED.model.model_copy(update={"max_restarts": 9})
    )
    stuck = supervisor.send(Adjust(1, resolved=changed))
    await asyncio.sleep(0.05)
    assert stuck.finished is None
    assert await supervisor.send(swap_to("second")).outcome() is None
    assert "The length was not changed" in stuck.error and supervisor.model == RESOLVED.model


async def test_no_command_is_left_waiting_when_the_supervisor_ends(running):
    early = [running.supervisor.send(Adjust(length)) for length in (1, 3)]
    running.task.cancel()
    await asyncio.wait([running.task])
    for command in (*early, running.supervisor.send(swap_to("second"))):
        assert await command.outcome() == "the server is shutting down"


@pytest.mark.parametrize(
    ("failures", "counted"),
    [
        ([(1, 1)] * 2 + [(1, 2)] * 2, 3),  # A second request's all count.
        ([(1, 1), (1, 2), (300, None)], 1),  # It had served for long.
        ([(1, None)] * 2, 2),
    ],
)
def test_the_failures_that_count_double_the_pause_and_use_up_the_restarts(failures, counted):
    restarts = RestartPolicy(Policy())
    for served, series in failures:
        restarts.served(served)
        restarts.failed_in_service(series)
    assert restarts.backoff == [0, 1, 2, 4][counted]
    assert restarts.is_exhausted(counted - 1) and not restarts.is_exhausted(counted)


def test_one_request_uses_up_no_limit_and_old_failures_are_forgotten_at_a_swap_too():
    restarts = RestartPolicy(Policy())
    for _ in range(5):
        restarts.failed_in_service(1)
    assert (restarts.backoff, restarts.is_exhausted(0)) == (1, False)
    restarts.served(300)
    assert restarts.backoff == 0
