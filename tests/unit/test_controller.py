"""The length controller, on simulated traffic whose best length follows from its construction."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.speculation.controller import Controller
from draftgate.speculation.step import Step
from tests.unit.traffic import EASY, HOPELESS, MIDDLING, Engine, Traffic


def test_the_three_kinds_of_traffic_want_different_lengths():
    assert [traffic.best for traffic in (EASY, MIDDLING, HOPELESS)] == [8, 2, 0]


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("traffic", [EASY, MIDDLING, HOPELESS])
def test_it_comes_within_3_percent_of_the_best_length_learning_included(traffic, late):
    assert Engine(late=late).run(traffic, 2000) > 0.97 * traffic.speed(traffic.best)


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("traffic", [EASY, HOPELESS])
def test_it_serves_a_drafter_that_proposes_only_sometimes(traffic, requests):
    traffic = replace(traffic, proposes=0.4, requests=requests)
    engine = Engine()
    engine.run(traffic, 2000)
    speeds = [traffic.speed(length) for length in engine.chosen]
    assert sum(speeds) / len(speeds) > 0.96 * traffic.speed(traffic.best)


@pytest.mark.parametrize("prefill_cost", [0.0002, 0.002])
@pytest.mark.parametrize("traffic", [EASY, MIDDLING, HOPELESS])
def test_it_learns_under_a_load_that_puts_prefill_in_every_step(traffic, prefill_cost):
    traffic = replace(traffic, requests=100, prefill_cost=prefill_cost)
    engine = Engine()
    engine.run(traffic, 600)
    assert engine.run(traffic, 400) > 0.95 * traffic.speed(traffic.best)


def test_it_starts_by_drafting():
    engine = Engine(start=2)
    engine.run(HOPELESS, 4)
    assert engine.chosen == [2] * 4


@pytest.mark.parametrize("seed", range(5))
def test_timing_length_0_on_a_noisy_host_does_not_crowd_out_a_faster_length(seed):
    noisy = Traffic(accept=0.9, token_cost=0.01, requests=1, noise=0.2)
    engine = Engine(seed, start=2)
    engine.run(noisy, 300)
    assert engine.usual == noisy.best


def test_with_drafting_off_it_keeps_probing_at_a_small_cost():
    engine = Engine()
    engine.run(HOPELESS, 1000)
    speed = engine.run(HOPELESS, 3000)
    assert engine.usual == 0
    assert any(engine.chosen[-300:])
    assert speed > 0.985


@pytest.mark.parametrize("requests", [1, 16])
def test_it_follows_the_traffic_off_and_on_again_at_one_batch_size(requests):
    easy = replace(EASY, token_cost=0.15, requests=requests)
    hopeless = replace(HOPELESS, accept=0.01, token_cost=0.15, requests=requests)
    engine = Engine()
    for traffic in (easy, hopeless, easy, hopeless, easy):
        engine.run(traffic, 200)
        engine.run(traffic, 200)
        assert engine.usual == traffic.best


def test_it_remembers_a_length_for_each_batch_size():
    few = Traffic(accept=0.7, token_cost=0.01, requests=2)
    many = Traffic(accept=0.7, token_cost=0.9, requests=64, plain_step=0.1)
    engine = Engine()
    for traffic in (few, many):
        engine.run(traffic, 1500)
    for traffic in (few, many, few):
        engine.run(traffic, 30)
        assert engine.usual == traffic.best


def test_it_notices_that_a_length_has_become_dearer():
    engine = Engine()
    engine.run(Traffic(accept=0.7, token_cost=0.02), 1500)
    dear = Traffic(accept=0.7, token_cost=0.5)
    engine.run(dear, 500)
    assert engine.run(dear, 500) > 0.95 * dear.speed(dear.best)


@pytest.mark.parametrize("seed", range(3))
def test_it_does_not_flap_between_lengths_that_are_equally_good(seed):
    tied = Traffic(accept=0.6, token_cost=0.29)
    assert tied.speed(1) == pytest.approx(tied.speed(2), rel=0.002)
    engine = Engine(seed)
    engine.run(tied, 500)
    engine.run(tied, 3000)
    assert engine.switches <= 4


@pytest.mark.parametrize("slow_steps", [{0}, {0, 1, 2}, {3, 4}, set(range(6, 600, 37))])
def test_compile_time_and_stalls_do_not_mislead_it(slow_steps):
    speed = Engine().run(EASY, 600, stall=lambda index: 5.0 * (index in slow_steps))
    assert speed > 0.94 * EASY.speed(8)


def test_a_machine_that_slows_down_does_not_change_the_length():
    engine = Engine()
    engine.run(EASY, 1000)
    engine.run(replace(EASY, plain_step=0.06), 500)
    assert set(engine.currents) == {8}


def test_without_a_clean_timing_it_keeps_its_starting_length():
    engine = Engine()
    engine.run(HOPELESS, 200, steady=False)
    assert set(engine.chosen) == {4}
    assert engine.controller.seconds == 0


@pytest.mark.parametrize("traffic", [EASY, MIDDLING, HOPELESS])
def test_its_gain_matches_the_simulated_one(traffic):
    engine = Engine()
    speed = engine.run(traffic, 1000)
    gain = engine.controller.plain_seconds / engine.controller.seconds
    assert gain == pytest.approx(speed, rel=0.1)


def test_a_stall_is_not_counted_as_gain():
    engine = Engine()
    engine.run(EASY, 500)
    controller = engine.controller
    saved = controller.plain_seconds - controller.seconds
    engine.run(EASY, 1, stall=lambda index: 60.0)
    assert controller.plain_seconds - controller.seconds == pytest.approx(saved, rel=0.02)


def test_a_new_batch_size_stays_out_of_the_gain_until_length_0_is_known_there():
    engine = Engine()
    engine.run(replace(EASY, requests=1), 500)
    crowd = replace(EASY, token_cost=0.4, requests=128, plain_step=0.05)
    seconds, plain_seconds = engine.controller.seconds, engine.controller.plain_seconds
    engine.run(crowd, 1)
    assert engine.controller.seconds == seconds
    speed = engine.run(crowd, 300)
    gain = (engine.controller.plain_seconds - plain_seconds) / (engine.controller.seconds - seconds)
    assert gain == pytest.approx(speed, rel=0.1)


def test_prefill_counts_on_both_sides_of_the_gain():
    engine = Engine()
    engine.run(EASY, 500)
    controller = engine.controller
    saved, seconds = controller.plain_seconds - controller.seconds, controller.seconds
    controller.observe(Step(8, {}, {}, seconds, prefill=500))
    assert controller.plain_seconds / controller.seconds == pytest.approx(1 + saved / seconds / 2)


def test_there_is_no_gain_without_length_0_to_compare_with():
    engine = Engine(candidates=(2, 4, 8))
    engine.run(EASY, 300)
    assert (engine.usual, engine.controller.seconds) == (8, 0)


def test_only_a_drafter_that_was_never_of_use_is_said_to_stay_off():
    useless, useful = Engine(), Engine()
    useless.run(HOPELESS, 50)
    assert not useless.controller.stays_off
    useless.run(HOPELESS, 4000)
    useful.run(EASY, 4000)
    useful.run(HOPELESS, 4000)
    assert useless.controller.stays_off
    assert not useful.controller.stays_off


@pytest.mark.parametrize("plain_step", [0.005, 0.05])
def test_it_takes_a_minute_of_busy_time_to_say_so_and_a_stall_is_none(plain_step):
    engine, traffic = Engine(), replace(HOPELESS, plain_step=plain_step)
    engine.run(traffic, round(55 / plain_step), stall=lambda index: 100.0 * (index == 300))
    assert not engine.controller.stays_off
    engine.run(traffic, round(10 / plain_step))
    assert engine.controller.stays_off


def test_a_drafter_that_gains_nothing_is_said_to_stay_off_even_if_it_costs_nothing():
    engine = Engine()
    engine.run(Traffic(accept=0.001, token_cost=0.0), 4000)
    assert engine.controller.stays_off


@pytest.mark.parametrize(("candidates", "start"), [((3,), 3), ((0, 2), 1), ((), 0)])
def test_it_needs_a_choice_that_includes_its_start(candidates, start):
    with pytest.raises(ValueError, match="two or more lengths"):
        Controller(candidates, start)


@given(
    candidates=st.sets(st.integers(0, 40), min_size=2, max_size=6),
    spells=st.lists(
        st.tuples(
            st.integers(1, 1024),
            st.floats(0, 1),
            st.floats(0, 1),
            st.floats(1e-7, 1e5) | st.sampled_from([0.0, -1.0, math.inf, math.nan]),
            st.booleans(),
            st.sampled_from([0, 1, 100_000]),
            st.integers(1, 15),
        ),
        max_size=15,
    ),
)
def test_whatever_it_sees_it_chooses_a_candidate(candidates, spells):
    length = max(candidates)
    controller = Controller(candidates, length)
    for requests, proposing, accepting, seconds, steady, prefill, steps in spells:
        for _ in range(steps):
            chosen = controller.choose(requests)
            assert {chosen, controller.current} <= candidates
            proposals = round(proposing * requests)
            emitted = Counter({1: requests - proposals})
            emitted[1 + round(accepting * length)] += proposals
            controller.observe(Step(length, {length: proposals}, emitted, seconds, steady, prefill))
            length = chosen
    assert 0 <= controller.seconds < math.inf
    assert 0 <= controller.plain_seconds < math.inf
