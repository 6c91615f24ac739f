"""Scenarios that each need one of the mechanisms of the controller: they fail without it."""

import random
from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.replay import Choice, replay
from draftgate.speculation import acceptance, costs, probing, shifts
from tests.unit.traffic import EASY, HOPELESS, MIDDLING, Engine

ONE_EASY = replace(EASY, token_cost=0.15, requests=1)
ONE_HOPELESS = replace(HOPELESS, token_cost=0.4, requests=1)


def choices(engine, traffic):
    """The speed of the last run's choices ÷ the best length's."""
    return fmean(map(traffic.speed, engine.chosen)) / traffic.speed(traffic.best)


def after(seed, *spells):
    engine = Engine(seed)
    for traffic, steps in spells:
        engine.run(traffic, steps)
    return choices(engine, traffic)


def a_lone_request_becomes_easy_after_long_at_length_0(seed):
    return after(seed, (ONE_HOPELESS, 1000), (replace(ONE_EASY, token_cost=0.4), 600))


def easy_traffic_is_back_after_a_short_hopeless_spell(seed):
    return after(
        seed, (ONE_EASY, 200), (replace(ONE_HOPELESS, token_cost=0.3), 60), (ONE_EASY, 150)
    )


def drafts_become_a_fifth_dearer_and_length_0_does_not(seed):
    """The true gain ÷ the gain ratio, some minutes later."""
    engine, dearer = Engine(seed, 8, candidates=(0, 8)), replace(ONE_EASY, token_cost=0.22)
    engine.run(ONE_EASY, 2000)
    engine.run(dearer, 25_000)
    controller = engine.controller
    seconds, plain_seconds = controller.seconds, controller.plain_seconds
    truth = engine.run(dearer, 1000)
    return truth * (controller.seconds - seconds) / (controller.plain_seconds - plain_seconds)


def a_block_drafters_first_tokens_are_worse_in_a_longer_block(seed):
    rates = {3: 0.85, 7: 0.8, 11: 0.6}
    seconds = {3: 1.4, 7: 1.6, 11: 1.7}
    panel = {k: Choice(seconds[k], tuple(rates[k] ** (i + 1) for i in range(k))) for k in rates}
    return replay(panel | {0: Choice(1.0)}, random.Random(seed), steps=1500)


def the_first_timings_are_mostly_prefill(seed):
    loaded = replace(MIDDLING, requests=100, prefill_cost=0.0002)
    return after(seed, (loaded, 600), (loaded, 100))


def beside_a_busy_neighbour(seed, traffic=MIDDLING):
    """The host halves its speed for spells of some 30 steps."""
    rng, engine, slow = random.Random(seed), Engine(seed), False

    def stall(_):
        nonlocal slow
        slow ^= rng.random() < 0.03
        return slow * traffic.plain_step * (1 + traffic.token_cost * engine.length)

    engine.run(traffic, 1500, stall=stall)
    return choices(engine, traffic)


@pytest.mark.parametrize(
    ("scenario", "seeds", "floor", "without"),
    [
        (a_lone_request_becomes_easy_after_long_at_length_0, 10, 0.87, (shifts, "HINT", 99)),
        (
            easy_traffic_is_back_after_a_short_hopeless_spell,
            10,
            0.86,
            (probing, "EAGER_WATCH_BUDGET", 0),
        ),
        (drafts_become_a_fifth_dearer_and_length_0_does_not, 3, 0.96, (costs, "SHAPE_DRIFT", 0)),
        (
            a_block_drafters_first_tokens_are_worse_in_a_longer_block,
            3,
            0.98,
            (acceptance, "_corrected", lambda pooled, own: pooled),
        ),
        (the_first_timings_are_mostly_prefill, 4, 0.96, (probing, "UNTRIED_FAR_OFF", 0)),
        (beside_a_busy_neighbour, 10, 0.95, (costs, "LASTING", 1)),
    ],
)
def test_the_scenario_needs_its_mechanism(monkeypatch, scenario, seeds, floor, without):
    having = fmean(map(scenario, range(seeds)))
    monkeypatch.setattr(*without)
    assert having > floor > fmean(map(scenario, range(seeds)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("traffic", [EASY, MIDDLING, HOPELESS, replace(MIDDLING, requests=1)])
def test_a_host_that_stalls_at_random_costs_its_choices_under_5_percent(traffic, seed):
    """One step in seven takes longer: mostly by about a step, and now and then by fifty."""
    rng, engine = random.Random(seed), Engine(seed)

    def stall(_):
        length = rng.choices([0, 1, 50], [0.85, 0.14, 0.01])[0]
        return length * rng.expovariate(1) * traffic.plain_step

    engine.run(traffic, 1500, stall=stall)
    assert choices(engine, traffic) > 0.95
