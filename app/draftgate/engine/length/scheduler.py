"""Runs in vLLM's EngineCore process, as its `scheduler_cls`."""

import os
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from draftgate.engine.length.steering import SteeredScheduler
from draftgate.engine.patches.apply import apply
from draftgate.messages import updates
from draftgate.messages.steering import SETTINGS_VARIABLE, UTILITY, LengthSettings
from draftgate.speculation.setting import Length


class Steered(SteeredScheduler, Scheduler):  # type: ignore[misc]
    pass


class AsyncSteered(SteeredScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


def build(vllm_config: Any, *args: Any, **kwargs: Any) -> SteeredScheduler:
    """Only vLLM's finished config says whether scheduling is async, so this is no class."""
    apply("length_control", setattr, EngineCore, UTILITY, _utility)
    kind = AsyncSteered if vllm_config.scheduler_config.async_scheduling else Steered
    plan = LengthSettings.model_validate_json(os.environ[SETTINGS_VARIABLE])
    if plan.updates:
        from draftgate.engine.updates.core import carry_out

        apply("head_updates", setattr, EngineCore, updates.UTILITY, carry_out)
    return kind(vllm_config, *args, plan=plan, **kwargs)


def _utility(core: Any, length: Length | None) -> tuple[str | None, str]:
    """Sets the length, if one is given. Returns the reason for a refusal, and a `LengthReport`."""
    steering = core.scheduler.steering
    refusal = None if length is None else steering.change(length)
    return refusal, steering.report().model_dump_json()
