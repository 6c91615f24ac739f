"""Runs in every process of a test's engine, before anything else.

It gives the scheduler a clock that goes by the work done, so that `auto` decides the same on any
machine. It also records each step, and each time that the drafter's own code runs.
"""

import json
import os
from pathlib import Path

from draftgate.engine.length import skipping
from draftgate.engine.length.steering import SteeredScheduler
from draftgate.engine.lookup.copying import Copying
from draftgate.engine.patches import drafter_switch
from draftgate.messages.steering import ACTION
from draftgate.speculation import rest

FOLDER = Path(os.environ["CYCLE_FOLDER"])
SETTLE = rest.SETTLE
STEP, DRAFT_TOKEN, PROMPT_TOKEN, DRAFTER = json.loads(os.environ["CYCLE_SECONDS"])


def record(name, entry):
    with (FOLDER / name).open("a") as file:
        print(json.dumps(entry), file=file)


def patch(owner, name):
    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


@patch(SteeredScheduler, "__init__")
def with_work_clock(original, scheduler, *args, **kwargs):
    scheduler.now = 0.0
    original(scheduler, *args, clock=lambda: scheduler.now, **kwargs)
    config = scheduler.vllm_config
    graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    record("config", {"async": bool(config.scheduler_config.async_scheduling), "graphs": graphs})


@patch(SteeredScheduler, "update_from_output")
def advance_clock(original, scheduler, output, result, *args, **kwargs):
    # Other tests share the engine, and their length 0 must stay as brief as it is in real time.
    rest.SETTLE = SETTLE if (FOLDER / "settles").exists() else float("inf")
    if sizes := output.num_scheduled_tokens:
        action = getattr(output, ACTION, None)
        drafts = sum(map(len, output.scheduled_spec_decode_tokens.values()))
        prompt = output.total_num_scheduled_tokens - drafts - len(sizes)
        scheduler.now += STEP + DRAFT_TOKEN * drafts / len(sizes) + PROMPT_TOKEN * prompt
        scheduler.now += DRAFTER * (action != "skip")
        hits = [request.num_computed_tokens for request in output.scheduled_new_reqs]
        record("steps", {"action": action, "hits": hits})
    return original(scheduler, output, result, *args, **kwargs)


@patch(skipping.Skipping, "_may_mend")
def unless_forbidden(original, skipping):
    return not (FOLDER / "no-mending").exists() and original(skipping)


@patch(Copying, "_in_own_text")
def unless_head_alone(original, *args):
    return not (FOLDER / "no-lookup").exists() and original(*args)


@patch(drafter_switch.Stopwatch, "latest")
def work_lap(original, watch):
    timing = original(watch)
    assert timing is None or timing.seconds > 0
    return timing and timing._replace(seconds=DRAFTER)


@patch(drafter_switch.Switch, "__init__")
def count_drafting(original, switch, propose, *args):
    def counted(*args, **kwargs):
        record("drafter", os.getpid())
        return propose(*args, **kwargs)

    original(switch, counted, *args)
