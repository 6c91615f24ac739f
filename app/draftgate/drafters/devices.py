"""Which GPUs each model gets, and whether those that share one can."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from draftgate.config.schema import NONE, Config, Model
from draftgate.drafters.findings import Finding, Report

_RANKS = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")
_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

# A GPU's number, or its UUID.
Device = int | str


def assign_devices(
    config: Config, held: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[int, ...] | None]:
    """Each model's GPUs. None leaves the choice to the model's own settings, or to vLLM.

    A model that names none stays on those that it has `held`, if they still suit it.
    """
    named = {device for model in config.models.values() for device in _named(model)}
    kept = {
        name: gpus
        for name, gpus in held.items()
        if (model := config.models.get(name))
        and len(default_gpus(model)) == len(gpus)
        and named.isdisjoint(gpus)
    }
    taken = named.union(*kept.values())
    free = (device for device in itertools.count() if device not in taken)
    assigned: dict[str, tuple[int, ...] | None] = {}
    for name, model in config.models.items():
        if name in kept:
            assigned[name] = kept[name]
        elif not default_gpus(model) or len(config.models) == 1:
            assigned[name] = model.devices
        else:
            assigned[name] = tuple(itertools.islice(free, len(default_gpus(model))))
    return assigned


def default_gpus(model: Model) -> tuple[int, ...]:
    """The first few, which vLLM takes for a model that makes no choice. Empty if it makes one."""
    if model.devices or _own_choice(model):
        return ()
    return tuple(range(max(_gpus_needed(options) for options in _engines(model).values())))


def check_devices(config: Config) -> list[Finding]:
    findings = [f for name, model in config.models.items() for f in _check_count(name, model)]
    findings += [f for name, model in config.models.items() for f in _check_split(name, model)]
    tenants: dict[Device, dict[str, None]] = {}
    for name, model in config.models.items():
        for device in _named(model):
            tenants.setdefault(device, {})[name] = None
    shared: dict[tuple[str, ...], list[Device]] = {}
    for device, names in tenants.items():
        if len(names) > 1:
            shared.setdefault(tuple(names), []).append(device)
    for group, devices in shared.items():
        findings += _check_sharing({name: config.models[name] for name in group}, devices)
    return findings


def chosen_gpus(model: Model) -> list[Device]:
    """Those that the model picks among the visible ones. Empty if it picks none."""
    return list(model.devices or dict.fromkeys(_own_choice(model).get("device_ids", ())))


def occupied_gpus(options: Mapping[str, Any], env: Mapping[str, str]) -> set[Device]:
    """The GPUs that an engine with these options and this whole environment loads onto."""
    # With no choice of its own, an engine takes the first that it sees.
    gpus = _devices(options.get("device_ids") or ()) or [*range(_gpus_needed(options))]
    runtime = env.get("HIP_VISIBLE_DEVICES") or env.get("CUDA_VISIBLE_DEVICES", "")
    # Each setting counts within the next.
    for visible in (_devices(runtime), _devices(env.get("ROCR_VISIBLE_DEVICES", ""))):
        gpus = [visible[g] if isinstance(g, int) and g < len(visible) else g for g in gpus]
    return set(gpus)


def option_count(options: Mapping[str, Any], key: str, default: int) -> int:
    return math.ceil(_number(options.get(key), default))


def _check_split(name: str, model: Model) -> list[Finding]:
    report, nodes = Report(f"models.{name}.engine"), option_count(model.engine, "nnodes", 1)
    for ranks in sorted({_world_size(options) for options in _engines(model).values()}):
        if ranks % nodes:
            report.error(
                f"{nodes} nodes cannot share {ranks} GPU{'s' * (ranks > 1)} evenly (tensor × "
                "pipeline × data parallel size). Set those sizes for all the nodes together."
            )
    return report.findings


def _check_count(name: str, model: Model) -> list[Finding]:
    report = Report(f"models.{name}.devices")
    if model.devices is None:
        return []
    if own := _own_choice(model):
        report.error(f"`devices` and {next(iter(own))} both choose the GPUs. Remove one.")
    drafter, options = max(_engines(model).items(), key=lambda item: _gpus_needed(item[1]))
    needed = _gpus_needed(options)
    # Ray finds the other ranks on other nodes.
    if needed > len(model.devices) and options.get("distributed_executor_backend") != "ray":
        who = "the model" if drafter == NONE else f"drafter '{drafter}'"
        report.error(
            f"{len(model.devices)} named, but {who} needs {needed} GPUs (tensor × pipeline × data "
            f"parallel size). Name {needed}, or lower those sizes."
        )
    return report.findings


def _check_sharing(models: dict[str, Model], devices: list[Device]) -> list[Finding]:
    gpus = f"GPU{'s' * (len(devices) > 1)} {', '.join(map(str, devices))}"
    findings, shares = [], {}
    for name, model in models.items():
        engines = _engines(model).values()
        if not all(_share(e) or e.get("kv_cache_memory_bytes") for e in engines):
            others = ", ".join(other for other in models if other != name)
            message = (
                f"it shares {gpus} with {others} but does not state its memory, so vLLM would take "
                "nearly all of it. Set gpu_memory_utilization or kv_cache_memory_bytes here."
            )
            findings.append(Finding("error", f"models.{name}.engine", message))
        # Any declared drafter can be swapped in, so the hungriest counts.
        if share := max(_share(options) for options in engines):
            shares[name] = share
    if (total := round(math.fsum(shares.values()), 9)) > 1:
        terms = " + ".join(f"{share:g} ({name})" for name, share in shares.items())
        message = (
            f"the memory shares on {gpus} add to {total:g}, which is more than 1: {terms}. Lower "
            "gpu_memory_utilization, or give the models separate `devices`."
        )
        findings.append(Finding("error", "models", message))
    return findings


def _engines(model: Model) -> dict[str, dict[str, Any]]:
    """The options of each engine that the model can run, by drafter."""
    return {drafter: model.engine_options(drafter) for drafter in (NONE, *model.drafters)}


def _own_choice(model: Model) -> dict[str, list[Device]]:
    """The settings other than `devices` that choose GPUs, and those they name."""
    chosen: dict[str, list[Device]] = {}
    for drafter, options in _engines(model).items():
        env = model.environment(drafter)
        settings = {key: env[key] for key in env if key.endswith("_VISIBLE_DEVICES")}
        if "device_ids" in options:
            settings["device_ids"] = options["device_ids"]
        for key, value in settings.items():
            chosen.setdefault(key, []).extend(_devices(value))
    return chosen


def _devices(value: Any) -> list[Device]:
    words = value if isinstance(value, list | tuple) else str(value).split(",")
    ids = [word for word in (str(w).strip() for w in words) if word not in ("", "-1")]
    return [int(i) if i.isdecimal() else i for i in ids]


def _named(model: Model) -> list[Device]:
    if model.devices:
        return list(model.devices)
    own = _own_choice(model)
    # The outermost setting holds the GPUs' own numbers: the others count within it.
    return next((own[key] for key in (*reversed(_VISIBLE), *own) if key in own), [])


def _number(value: Any, default: float) -> float:
    """An option's value. One that is no number is for vLLM's parser to refuse."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return default
    return number if 0 < number <= 2**16 else default


def _share(options: dict[str, Any]) -> float:
    return _number(options.get("gpu_memory_utilization"), 0)


def _world_size(options: Mapping[str, Any]) -> int:
    return math.prod(option_count(options, key, 1) for key in (*_RANKS, "data_parallel_size"))


def _gpus_needed(options: Mapping[str, Any]) -> int:
    """On this node."""
    if (nodes := option_count(options, "nnodes", 1)) > 1:
        return math.ceil(_world_size(options) / nodes)
    replicas = options.get("data_parallel_size_local", options.get("data_parallel_size"))
    if "data_parallel_rank" in options:
        replicas = 1
    sizes = (*(options.get(key) for key in _RANKS), replicas)
    return math.prod(math.ceil(_number(size, 1)) for size in sizes)
