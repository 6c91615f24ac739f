"""What a new config asks of one model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from draftgate.config.schema import Model
from draftgate.drafters.resolved import ResolvedConfig
from draftgate.errors import ConfigError
from draftgate.host.files import stamp_of
from draftgate.speculation.setting import offered
from draftgate.supervisor.engine import inputs
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.nodes.agreement import digest_of
from draftgate.supervisor.nodes.peers import Peers
from draftgate.supervisor.setup import Gpus, Setup
from draftgate.supervisor.status import Status

Action = Literal["keep", "update", "set_length", "swap", "start", "stop"]

_LENGTH = "num_speculative_tokens"


@dataclass(frozen=True)
class Step:
    name: str
    action: Action
    supervisor: Supervisor | None
    setup: Setup | None = None
    changed: tuple[str, ...] = ()


class Disk:
    """What is there now, of the files that run and those that would. Making one blocks."""

    def __init__(self, running: Iterable[Setup], resolved: ResolvedConfig) -> None:
        self._stamps = {path: stamp_of(path) for setup in running for path in setup.files or ()}
        self._faults = {
            (name, drafter): inputs.fault_in(each.model, plan, each.target_findings)
            for name, each in resolved.models.items()
            for drafter, plan in each.plans.items()
        }

    def replaced(self, running: Setup) -> set[str]:
        loaded = (running.files or {}).items()
        return {path for path, file in loaded if self._stamps.get(path, file.stamp) != file.stamp}

    def fault(self, wanted: Setup) -> str | None:
        # The file's own drafter has passed the check, but one that an operator selected has not.
        error = next(map(str, wanted.choice.plan.errors), None)
        return error or self._faults[wanted.resolved.name, wanted.choice.drafter]


def step_for(supervisor: Supervisor, wanted: Setup, disk: Disk, held: Gpus) -> Step:
    status, name, new = supervisor.status, wanted.resolved.name, wanted.resolved.model
    now, old = status.setup, status.model
    assert now
    changed = ["name"] * (name != supervisor.name)
    changed += [key for key in Model.model_fields if getattr(old, key) != getattr(new, key)]
    if moved := bool(wanted.devices and held and wanted.devices != held):
        changed += ["devices"] * ("devices" not in changed)
    action = "swap" if moved or status.state == "failed" else _for_settings(status, new, changed)
    if action != "swap":
        # What an operator has selected stays, and so does a fallback.
        selected = new.drafter if now.choice.drafter == new.drafter else now.selected
        kept = Setup.of(wanted.resolved, wanted.devices, selected)
        keeps_length = action != "set_length"
        wanted = (
            replace(kept, choice=kept.choice.with_length_of(now.choice)) if keeps_length else kept
        )
    if replaced := disk.replaced(now):
        plans = now.resolved.plans.values()
        weights = {path for plan in plans for path in inputs.checkpoints(old, plan)}
        changed += ["weights"] * bool(replaced & weights) + ["files"] * bool(replaced - weights)
        action = "swap"
    return Step(name, action, supervisor, wanted, tuple(changed))


def on_all_nodes(peers: Peers, step: Step) -> Step:
    assert step.supervisor and step.setup
    now, resolved = step.supervisor.status.setup, step.setup.resolved
    if step.action == "keep" or not now:
        return step
    stays = step.setup if step.action == "swap" else Setup.of(resolved, None, now.choice.drafter)
    digest = digest_of(resolved.model, stays.choice)
    if not digest.differences(digest_of(now.resolved.model, now.choice)):
        return step
    if mismatch := peers.mismatch(resolved.model, step.setup.choice):
        raise ConfigError(mismatch)
    # Even for a length alone: a follower that restarts with this config must find it running.
    return replace(step, action="swap")


def launch_of(model: Model, drafter: str) -> object:
    """All that an engine is started with, but for the length."""
    declared = model.drafters.get(drafter)
    return (
        (model.model, model.devices, model.per_request_length),
        (model.engine_options(drafter), model.environment(drafter)),
        declared and declared.model_dump(exclude={_LENGTH, "engine", "env"}),
    )


def _for_settings(running: Status, new: Model, changed: list[str]) -> Action:
    old, serving = running.model, running.drafter
    if not changed:
        return "keep"
    if serving != new.drafter:
        return "update" if _leaves_alone(old, new, serving, running.selected) else "swap"
    if launch_of(old, new.drafter) != launch_of(new, new.drafter):
        return "swap"
    return _for_length(running, new)


def _leaves_alone(old: Model, new: Model, *others: str) -> bool:
    """Whether the change leaves alone both the file's drafter and those that stand in for it."""
    return old.drafter == new.drafter and all(
        old.drafters.get(drafter) == new.drafters.get(drafter)
        and launch_of(old, drafter) == launch_of(new, drafter)
        for drafter in (old.drafter, *others)
    )


def _for_length(running: Status, new: Model) -> Action:
    if not (declared := new.drafters.get(new.drafter)):
        return "update"
    length, state = declared.num_speculative_tokens, running.length
    before = running.model.drafters[new.drafter].num_speculative_tokens
    if length == before or (running.engine and length == state.setting):
        return "update"
    return "set_length" if length in offered(state.candidates) else "swap"
