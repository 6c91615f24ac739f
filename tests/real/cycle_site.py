"""Runs in every process of a test's engine, as its `sitecustomize`.

It gives the scheduler a clock that goes by the work done, so that `auto` decides the same on any
machine. It also records each step, and each time that the drafter's own code runs.
"""

import json
import os
from pathlib import Path

from draftgate.engine import runner, skipping, stopwatch
from draftgate.engine.steering import SteeredScheduler
from draftgate.messages.orders import ORDER, Lap
from draftgate.speculation import rest

FOLDER = Path(os.environ["CYCLE_FOLDER"])
SETTLE = rest.SETTLE
# Seconds. Length 0 with the drafter on is slower than a draft that is accepted half the time.
STEP, DRAFT_TOKEN, PROMPT_TOKEN, DRAFTER = 0.4, 0.06, 0.0002, 0.15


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


@patch(SteeredScheduler, "update_from_output")
def advance_clock(original, scheduler, output, result, *args, **kwargs):
    # Other tests share the engine, and their length 0 must stay as brief as it is in real time.
    rest.SETTLE = SETTLE if (FOLDER / "settles").exists() else float("inf")
    if sizes := output.num_scheduled_tokens:
        order = getattr(output, ORDER, None)
        drafts = sum(map(len, output.scheduled_spec_decode_tokens.values()))
        prompt = output.total_num_scheduled_tokens - drafts - len(sizes)
        scheduler.now += STEP + DRAFT_TOKEN * drafts / len(sizes) + PROMPT_TOKEN * prompt
        scheduler.now += DRAFTER * (order != "skip")
        hits = [request.num_computed_tokens for request in output.scheduled_new_reqs]
        record("steps", {"order": order, "hits": hits})
    return original(scheduler, output, result, *args, **kwargs)


@patch(skipping.Skipping, "_may_mend")
def unless_forbidden(original, skipping):
    return not (FOLDER / "no-mending").exists() and original(skipping)


@patch(stopwatch.Stopwatch, "latest")
def work_lap(original, watch):
    lap = original(watch)
    assert lap is None or lap.seconds > 0
    return lap and Lap(lap.tokens, DRAFTER)


@patch(runner.Switch, "__init__")
def count_drafting(original, switch, propose, *args):
    def counted(*args, **kwargs):
        record("drafter", os.getpid())
        return propose(*args, **kwargs)

    original(switch, counted, *args)
