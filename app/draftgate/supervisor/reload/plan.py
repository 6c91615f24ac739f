"""What a new config asks of a running server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from draftgate.config.nodes import nodes_of
from draftgate.config.schema import Config, Model, Server
from draftgate.drafters.resolved import ResolvedConfig
from draftgate.errors import ConfigError
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.model import Supervisor
from draftgate.supervisor.reload.step import Disk, Step, launch_of, on_all_nodes, step_for
from draftgate.supervisor.setup import Setup

# Those that are read for each request.
LIVE_SETTINGS = (
    *("max_body_bytes", "max_json_depth", "max_json_values", "max_buffered_bytes"),
    *("max_n", "max_sequences", "shutdown_timeout", "share_prefix_cache"),
    *("failover_url", "failover_timeout"),
)


@dataclass(frozen=True)
class ReloadPlan:
    config: Config
    """What serves afterwards: the file's, with the server's settings that need a restart left."""
    steps: list[Step]
    applied: tuple[str, ...]
    needs_restart: tuple[str, ...]


def compare(fleet: Fleet, resolved: ResolvedConfig, disk: Disk) -> ReloadPlan:
    """It does not wait, so nothing changes between this and the commands that follow it."""
    kept = _pair(fleet.models, resolved.config.models)
    _require_free_names(fleet, resolved.config, kept)
    _require_same_nodes(fleet, resolved.config)
    held = {
        name: gpus for name, each in kept.items() if (gpus := fleet.gpus.held(each.status.setup))
    }
    devices = fleet.gpus.plan(resolved.config, held)
    steps = [Step(n, "stop", each) for n, each in fleet.models.items() if each not in kept.values()]
    for name, wanted in resolved.models.items():
        setup = Setup.of(wanted, devices.get(name))
        if supervisor := kept.get(name):
            step = step_for(supervisor, setup, disk, held.get(name))
            steps.append(on_all_nodes(fleet.peers, step) if nodes_of(fleet.config) else step)
        else:
            steps.append(Step(name, "start", None, setup))
    for step in steps if not fleet.skip_check else ():
        if step.action in ("start", "swap") and step.setup and (fault := disk.fault(step.setup)):
            raise ConfigError(f"models.{step.name} cannot start: {fault}")
    old, new = fleet.config.server, resolved.config.server
    changed = [key for key in Server.model_fields if getattr(old, key) != getattr(new, key)]
    live: dict[str, Any] = {key: getattr(new, key) for key in changed if key in LIVE_SETTINGS}
    config = resolved.config.model_copy(update={"server": old.model_copy(update=live)})
    return ReloadPlan(config, steps, tuple(live), tuple(key for key in changed if key not in live))


def _pair(running: Mapping[str, Supervisor], wanted: Mapping[str, Model]) -> dict[str, Supervisor]:
    """By its name in the file, each model that runs and stays. So a rename keeps its engine."""
    likenesses: tuple[Callable[[str, Model], object], ...] = (
        lambda name, model: (name, model.model),
        lambda _, model: launch_of(model, model.drafter),
        lambda _, model: model.model,
        lambda name, _: name,
    )
    left, pairs = dict(running), {}
    for key in likenesses:
        for name, model in wanted.items():
            alike = (old for old, each in left.items() if key(old, each.model) == key(name, model))
            if name not in pairs and (old := next(alike, None)) is not None:
                pairs[name] = left.pop(old)
    return pairs


def _require_free_names(fleet: Fleet, config: Config, kept: Mapping[str, Supervisor]) -> None:
    for owner, supervisor in kept.items():
        loading = (name for name, into in fleet.names.loading if into is supervisor)
        for adapter in (*supervisor.kept.adapters.added, *loading):
            name = config.served_names.get(adapter)
            if name is not None and not (name == owner and adapter in config.models[name].adapters):
                raise ConfigError(
                    f"models.{name} would answer to '{adapter}', an adapter that was loaded into "
                    f"{supervisor.name}. Rename one, or unload it"
                )


def _require_same_nodes(fleet: Fleet, config: Config) -> None:
    nodes = nodes_of(config)
    if nodes != nodes_of(fleet.config) or (nodes and fleet.models.keys() != config.models.keys()):
        raise ConfigError(
            "the nodes of a model, and the name of one that spans several, change only by a "
            "restart of every node"
        )
