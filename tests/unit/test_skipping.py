"""Skipping and trials, through the scheduler's hooks on a simulated engine."""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace as Bag

import pytest

from draftgate.engine.length.steering import Steering
from draftgate.engine.patches.apply import outcomes
from draftgate.messages.steering import (
    ACTION,
    DrafterTiming,
    IdsWithReport,
    LengthSettings,
    WorkerReport,
)
from draftgate.speculation import rest

CANDIDATES = (0, 1, 2, 4)
STEP = 0.02


@dataclass(frozen=True)
class Traffic:
    """Times are in steps with no drafter."""

    accept: float
    streams: int = 1
    answer: int = 100
    prefill: float = 2.0
    opening: int = 0
    """An answer's first tokens, of which none is accepted."""
    prompt: int = 50


SUITED, UNSUITED = Traffic(0.9), Traffic(0.3)
DRAFTER, DRAFT_TOKEN = 0.4, 0.25


class Engine:
    """A request for which the drafter was ever skipped has no draft accepted again."""

    def __init__(self, seed=0, cached=True, late=0, connector=None, auto=True):
        self.rng, self.cached, self.late = random.Random(seed), cached, late
        self.now, self.ids, self.laps, self.finished = 0.0, itertools.count(), [None] * 9, set()
        pool = Bag(get_new_blocks=None)
        cache = Bag(block_pool=pool, coordinator=Bag(single_type_managers=[]), evict_blocks=None)
        cache.get_computed_blocks = None
        config = Bag(
            use_v2_model_runner=True, speculative_config=None, kv_transfer_config=connector
        )
        config.parallel_config = Bag(pipeline_parallel_size=1)
        self.scheduler = Bag(vllm_config=config, num_spec_tokens=4, dynamic_sd_lookup=[])
        vars(self.scheduler).update(requests={}, running=[], kv_cache_manager=cache)
        plan = LengthSettings(candidates=CANDIDATES, start=2, auto=auto)
        self.steering = Steering(self.scheduler, plan, lambda: self.now)

    def run(self, traffic, steps):
        """The speed ÷ that with no drafter."""
        self.orders, began, self.plain = Counter(), self.now, 0.0
        for _ in range(steps):
            self._step(traffic)
        assert self.steering.report().fault is None
        return self.plain / (self.now - began)

    def _step(self, traffic):
        live, new = self.scheduler.requests, []
        old = list(live.values())
        while len(live) < traffic.streams:
            request = Bag(request_id=str(next(self.ids)), drafts=0, sampling_params=None)
            vars(request).update(num_prompt_tokens=traffic.prompt, num_computed_tokens=0)
            vars(request).update(whole=True, done=0)
            self.scheduler.running = list(live.values())
            self.steering.admit(request)
            request.answer = self.rng.randint(traffic.answer // 2 + 1, traffic.answer * 3 // 2)
            new.append(live.setdefault(request.request_id, request))
        self.scheduler.running = [*old, *new]
        length = self.steering[len(live)]
        sizes = {r.request_id: 1 + r.drafts for r in old}
        sizes |= {r.request_id: r.num_prompt_tokens for r in new}
        output = Bag(
            num_scheduled_tokens=sizes,
            total_num_scheduled_tokens=sum(sizes.values()),
            scheduled_spec_decode_tokens={r.request_id: [-1] * r.drafts for r in old if r.drafts},
            scheduled_new_reqs=new,
            scheduled_cached_reqs=Bag(
                req_ids=[r.request_id for r in old], num_output_tokens=[r.done for r in old]
            ),
            finished_req_ids=self.finished,
        )
        self.steering.scheduled(output)
        action = getattr(output, ACTION)
        self.orders[action] += 1
        gained = [1 + self._accepted(r, traffic) for r in live.values()]
        work = bool(old) + traffic.prefill * len(new)
        self.plain += STEP * (sum(gained[: len(old)]) / max(len(old), 1) + work - bool(old))
        drafter = 0.0 if action == "skip" else DRAFTER * work
        work += drafter + DRAFT_TOKEN * max((r.drafts for r in old), default=0)
        pace = STEP * self.rng.gauss(1, 0.05)
        self.now += work * pace
        tokens = output.total_num_scheduled_tokens
        self.laps.append(DrafterTiming(tokens, drafter * pace) if action == "time" else None)
        result = Bag(req_ids=IdsWithReport(live), sampled_token_ids=[[0] * n for n in gained])
        result.req_ids.report = WorkerReport(self.cached, self.laps[-1 - self.late])
        self.steering.ended(output, self.steering.decoding(output, result), result)
        for request, count in zip(live.values(), gained, strict=True):
            request.done += count
            request.num_computed_tokens = request.num_prompt_tokens + request.done - 1
            request.drafts = length
            request.whole &= action != "skip" or not self.cached
        self.finished = {key for key, r in live.items() if r.done >= r.answer}
        for key in self.finished:
            del live[key]

    def _accepted(self, request, traffic):
        if not request.whole or request.done < traffic.opening:
            return 0
        return min(request.drafts, int(math.log(1 - self.rng.random(), traffic.accept)))

    def gain(self, traffic, steps):
        """The gain ratio, and the true one."""
        before = self.steering.report()
        speed = self.run(traffic, steps)
        after = self.steering.report()
        return (after.plain_seconds - before.plain_seconds) / (
            after.seconds - before.seconds
        ), speed


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("streams", [1, 8, 64])
def test_an_unsuited_drafter_costs_under_4_percent(streams, cached, late):
    engine, traffic = Engine(cached=cached, late=late), replace(UNSUITED, streams=streams)
    engine.run(traffic, 800)
    assert engine.run(traffic, 2000) > 0.96


@pytest.mark.parametrize("late", [0, 2, 5])
def test_length_0_wins_although_it_is_the_slowest_while_the_drafter_runs(late):
    middling = Traffic(0.5)
    assert 1 / (1 + DRAFTER) < (1 + middling.accept) / (1 + DRAFTER + DRAFT_TOKEN) < 0.92
    engine = Engine(late=late)
    engine.run(middling, 800)
    assert engine.run(middling, 2000) > 0.96


def test_the_drafters_reading_of_long_prompts_counts_against_it():
    long_prompts = replace(SUITED, prefill=300)
    engine = Engine()
    engine.run(long_prompts, 800)
    assert engine.run(long_prompts, 8000) > 0.96


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("streams", [1, 8, 64])
def test_drafting_resumes_although_every_running_request_has_holes(streams, seed):
    suited, engine = replace(SUITED, streams=streams, prefill=0.2), Engine(seed)
    before = engine.run(suited, 600)
    engine.run(replace(suited, accept=UNSUITED.accept), 1500)
    assert engine.orders["skip"] > 900
    engine.run(suited, 1000)
    assert engine.run(suited, 400) > 0.93 * before > 1.2


def test_while_long_answers_with_holes_run_out_it_loses_no_more_than_the_drafters_upkeep():
    engine, long = Engine(), Traffic(0.3, streams=16, answer=3000)
    engine.run(long, 1200)
    speeds = [engine.run(replace(long, accept=0.9), 500) for _ in range(8)]
    assert min(speeds) > 0.93 / (1 + DRAFTER)
    assert speeds[-1] > 1.3


@pytest.mark.parametrize("change", [{"prompt": 200}, {"streams": 8}])
def test_another_kind_of_traffic_gets_its_trial_at_once(change):
    waits = []
    for seed in range(8):
        engine, unsuited = Engine(seed), replace(UNSUITED, answer=40, prefill=0.2)
        engine.run(unsuited, 1000)
        suited = replace(unsuited, accept=SUITED.accept, **change)
        waits.append(next(n for n in range(2000) if engine.run(suited, 1) and engine.orders["run"]))
    assert max(waits) <= 60, "the rest of the answer under way"


def test_prompts_of_every_length_do_not_keep_an_unsuited_drafter_on_trial():
    engine, dice = Engine(), random.Random(0)
    engine.run(UNSUITED, 800)
    mixed = [replace(UNSUITED, prompt=int(2 ** dice.uniform(4, 14))) for _ in range(60)]
    speeds = [engine.run(traffic, 100) for traffic in mixed]
    assert sum(speeds) / len(speeds) > 0.96


def test_a_drafter_that_breaks_even_is_not_on_trial_for_good():
    engine = Engine()
    engine.run(UNSUITED, 1000)
    engine.run(Traffic(0.57), 4000)
    assert engine.orders["skip"] > 2500


def test_a_trial_gets_past_an_opening_that_cannot_be_drafted():
    engine = Engine()
    engine.run(UNSUITED, 1000)
    slow_start = replace(SUITED, answer=400, opening=8)
    engine.run(slow_start, 3000)
    assert engine.run(slow_start, 1000) > 1.3


def test_answers_too_short_to_judge_do_not_keep_the_drafter_awake():
    engine = Engine()
    engine.run(UNSUITED, 1000)
    assert engine.run(replace(UNSUITED, answer=1), 2000) > 0.96


def test_timing_length_0_leaves_no_holes_while_drafting_wins():
    engine = Engine()
    engine.run(SUITED, 2000)
    assert engine.orders["time"] and not engine.orders["skip"]


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("traffic", [SUITED, UNSUITED, replace(SUITED, prefill=30, streams=4)])
def test_the_gain_ratio_compares_with_no_drafter(traffic, late):
    engine = Engine(late=late)
    engine.run(traffic, 500)
    ratio, truth = engine.gain(traffic, 1500)
    assert ratio == pytest.approx(truth, rel=0.06)


def test_a_length_0_set_by_hand_settles_and_gets_no_trials():
    engine = Engine(auto=False)
    engine.run(SUITED, 10)
    assert engine.steering.change(0) is None
    engine.run(replace(SUITED, answer=10_000), 1000)
    assert engine.orders["time"] == pytest.approx(rest.SETTLE / STEP / (1 + DRAFTER), rel=0.05)
    engine.run(SUITED, 2000)
    assert set(engine.orders) == {"skip"}


def test_with_a_kv_connector_a_cache_gets_no_holes_and_the_report_says_why():
    engine = Engine(connector=object())
    engine.run(replace(UNSUITED, accept=0.01), 1000)
    assert set(engine.orders) == {"run"}
    assert "KV connector" in engine.steering.report().unskippable
    assert engine.steering.report().current == 0


def test_workers_on_ray_are_never_told_to_skip():
    engine = Engine(cached=False)
    engine.scheduler.vllm_config.parallel_config.distributed_executor_backend = "ray"
    engine.run(replace(UNSUITED, accept=0.01), 300)
    assert set(engine.orders) == {"run"}
    assert "Ray" in engine.steering.report().unskippable


def test_a_vllm_whose_cache_is_built_otherwise_keeps_its_drafter_running():
    engine = Engine()
    del engine.scheduler.kv_cache_manager.evict_blocks
    engine.run(UNSUITED, 1000)
    assert set(engine.orders) == {"run"}
    assert "KV cache" in engine.steering.report().unskippable
    assert ("cache_holes", "absent", "there is no `evict_blocks`") in outcomes()
