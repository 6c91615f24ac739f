"""The trial of two heads, over seeded runs."""

import statistics
from random import Random

import pytest

from benchmarks.trial import TRAFFIC, run
from draftgate.speculation.trial import FEWEST_PAIRS, Trial, _t


def runs(name, gain, count=200):
    return [run(TRAFFIC[name], gain, seed) for seed in range(count)]


@pytest.mark.parametrize("name", TRAFFIC)
def test_a_head_10_percent_better_is_kept_and_one_5_percent_worse_is_not(name):
    better, worse = ([verdict for verdict, _ in runs(name, gain)] for gain in (0.1, -0.05))
    assert better.count("kept") >= 0.95 * len(better) and worse.count("kept") <= 0.01 * len(worse)


@pytest.mark.parametrize("name", TRAFFIC)
def test_a_far_worse_head_is_dropped_within_a_few_turns(name):
    found = runs(name, -0.9, 50)
    assert {verdict for verdict, _ in found} <= {"worse", "no_better"}
    assert statistics.median(requests for _, requests in found) <= 2 * FEWEST_PAIRS * 8 + 16


@pytest.mark.parametrize("seed", range(20))
def test_traffic_that_alternates_with_the_turns_favours_neither_head(seed):
    trial, turn = Trial(Random(seed)), 0
    while not (verdict := trial.end_turn(200 + (turn % 2) * 40 + Random(turn).randrange(9), 100)):
        turn += 1
    assert verdict != "kept"


# From a table of Student's t, at the one-sided 0.5%.
@pytest.mark.parametrize(("pairs", "value"), [(3, 9.925), (5, 4.604), (11, 3.169), (61, 2.660)])
def test_the_bound_is_students(pairs, value):
    assert _t(2.576, pairs) == pytest.approx(value, rel=0.07)
