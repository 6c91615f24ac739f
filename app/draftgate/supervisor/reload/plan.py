"""What a new config asks of a running server."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any, Literal

from draftgate.config.nodes import Nodes, nodes_of
from draftgate.config.schema import Model, Server
from draftgate.drafters.resolved import ResolvedConfig, ResolvedModel
from draftgate.errors import ConfigError
from draftgate.speculation.setting import offered
from draftgate.supervisor.choice import Choice
from draftgate.supervisor.engine.fingerprint import fingerprint
from draftgate.supervisor.engine.gpus import Gpus
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.nodes.agreement import digest_of
from draftgate.supervisor.status import Status

Action = Literal["keep", "update", "set_length", "swap", "start", "stop"]

# Those that are read for each request.
LIVE_SETTINGS = (
    *("max_body_bytes", "max_json_depth", "max_json_values", "max_buffered_bytes"),
    *("max_n", "max_sequences", "shutdown_timeout"),
)
_LENGTH = "num_speculative_tokens"


@dataclass(frozen=True)
class ModelStep:
    action: Action
    wanted: ResolvedModel | None = None
    changed: tuple[str, ...] = ()
    devices: Gpus = None


@dataclass(frozen=True)
class ReloadPlan:
    models: dict[str, ModelStep]
    server: dict[str, Any]
    """The settings that change at once."""
    needs_restart: tuple[str, ...]


async def compare(fleet: Fleet, resolved: ResolvedConfig) -> ReloadPlan:
    _require_free_names(fleet, resolved)
    nodes = _require_same_nodes(fleet, resolved)
    devices = fleet.gpus.plan(resolved.config, held := fleet.held_gpus())
    steps = {name: ModelStep("stop") for name in fleet.models if name not in resolved.models}
    for name, wanted in resolved.models.items():
        if supervisor := fleet.models.get(name):
            plan = wanted.plans[wanted.model.drafter]
            weights = await asyncio.to_thread(fingerprint, wanted.model, plan)
            gpus = held.get(name)
            moved = bool(devices.get(name) and gpus and devices[name] != gpus)
            steps[name] = _step(supervisor.status, wanted, weights, moved, devices.get(name))
            if nodes:
                steps[name] = _on_all_nodes(fleet, supervisor.status, wanted, steps[name])
        else:
            steps[name] = ModelStep("start", wanted, devices=devices.get(name))
    old, new = fleet.config.server, resolved.config.server
    changed = [key for key in Server.model_fields if getattr(old, key) != getattr(new, key)]
    live = {key: getattr(new, key) for key in changed if key in LIVE_SETTINGS}
    return ReloadPlan(steps, live, tuple(key for key in changed if key not in live))


def _require_free_names(fleet: Fleet, resolved: ResolvedConfig) -> None:
    for name, model in resolved.config.models.items():
        for served in (name, *model.aliases, *model.adapters):
            owner = fleet.by_served_name.get(served)
            stays = owner and owner.name in resolved.models and owner.name != name
            if owner and stays and served in owner.adapters.loaded:
                raise ConfigError(
                    f"models.{name} would answer to '{served}', an adapter that was loaded into "
                    f"{owner.name}. Rename one, or unload it"
                )


def _require_same_nodes(fleet: Fleet, resolved: ResolvedConfig) -> Nodes | None:
    nodes = nodes_of(resolved.config)
    if nodes != nodes_of(fleet.config) or (nodes and fleet.models.keys() != resolved.models.keys()):
        raise ConfigError(
            "the nodes of a model, and the name of one that spans several, change only by a "
            "restart of every node"
        )
    return nodes


def _on_all_nodes(
    fleet: Fleet, running: Status, wanted: ResolvedModel, step: ModelStep
) -> ModelStep:
    if step.action == "keep" or not (old := running.choice):
        return step
    model = wanted.model
    new = Choice(model.drafter, wanted.plans[model.drafter])
    stays = new.drafter if step.action == "swap" else old.drafter
    digest = digest_of(model, Choice(stays, wanted.plans[stays]))
    if not digest.differences(digest_of(running.model, old)):
        return step
    if mismatch := fleet.peers.mismatch(model, new):
        raise ConfigError(mismatch)
    # Even for a length alone: a follower that restarts with this config must find it running.
    return replace(step, action="swap")


def _step(
    running: Status, wanted: ResolvedModel, weights: object, moved: bool, devices: Gpus
) -> ModelStep:
    old, new = running.model, wanted.model
    changed = [key for key in Model.model_fields if getattr(old, key) != getattr(new, key)]
    same_drafter = running.choice is not None and running.choice.drafter == new.drafter
    replaced = same_drafter and weights != running.weights
    changed += ["weights"] * replaced + ["devices"] * (moved and "devices" not in changed)
    action: Action
    if running.state == "failed" or replaced or moved:
        action = "swap"
    elif not changed:
        action = "keep"  # With whatever an operator has selected since.
    elif running.choice and not same_drafter and _leaves_alone(old, new, running.choice.drafter):
        action = "update"
    elif not same_drafter or _launch(old, new.drafter) != _launch(new, new.drafter):
        action = "swap"
    else:
        action = _for_length(running, new)
    return ModelStep(action, wanted, tuple(changed), devices)


def _leaves_alone(old: Model, new: Model, serving: str) -> bool:
    """Whether the change leaves alone both the file's drafter and the one that serves instead."""
    return old.drafter == new.drafter and all(
        old.drafters.get(drafter) == new.drafters.get(drafter)
        and _launch(old, drafter) == _launch(new, drafter)
        for drafter in (old.drafter, serving)
    )


def _launch(model: Model, drafter: str) -> object:
    """All that an engine is started with, but for the length."""
    declared = model.drafters.get(drafter)
    return (
        (model.model, model.aliases, model.devices, model.per_request_length),
        (model.engine_options(drafter), model.environment(drafter)),
        declared and declared.model_dump(exclude={_LENGTH, "engine", "env"}),
    )


def _for_length(running: Status, new: Model) -> Action:
    if not (declared := new.drafters.get(new.drafter)):
        return "update"
    length, state = declared.num_speculative_tokens, running.length
    before = running.model.drafters[new.drafter].num_speculative_tokens
    if length in (before, state.setting):
        return "update"
    return "set_length" if length in offered(state.candidates) else "swap"
