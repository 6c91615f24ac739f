"""Runs in vLLM's EngineCore process, as its `scheduler_cls`."""

import os
from typing import Any, Literal

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from draftgate.engine.steering import SteeredScheduler
from draftgate.engine.steering_messages import PLAN_VARIABLE, UTILITY, Plan


class Steered(SteeredScheduler, Scheduler):  # type: ignore[misc]
    pass


class AsyncSteered(SteeredScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


def build(vllm_config: Any, *args: Any, **kwargs: Any) -> SteeredScheduler:
    """Only vLLM's finished config says whether scheduling is async, so this is no class."""
    setattr(EngineCore, UTILITY, _utility)
    kind = AsyncSteered if vllm_config.scheduler_config.async_scheduling else Steered
    plan = Plan.model_validate_json(os.environ[PLAN_VARIABLE])
    return kind(vllm_config, *args, plan=plan, **kwargs)


def _utility(core: Any, length: int | Literal["auto"] | None) -> tuple[str | None, str]:
    """Sets the length, if one is given. Returns the reason for a refusal, and a `Report`."""
    steering = core.scheduler.steering
    refusal = None if length is None else steering.change(length)
    return refusal, steering.report().model_dump_json()
