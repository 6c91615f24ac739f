import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.measuring.measurements import latency
from draftgate.tuning.ranking import cautions_of_method, recommend
from draftgate.tuning.results import read_results
from draftgate.tuning.statistics import estimate, student_t
from tests.unit.tuning_runs import RECORDED, STEADY, arm, run_of


def choice(*drafters, **settings):
    winner = recommend(run_of(*drafters, **settings))
    return winner.drafter, winner.length


def test_the_interval_is_students_t_on_the_logarithms():
    # Mean 2, standard deviation 1, and t(0.95, 2 degrees) = 2.92.
    found = estimate([[math.e, math.e**2, math.e**3]])
    logs = [math.log(value) for value in (found.low, found.value, found.high)]
    assert logs == pytest.approx([2 - 2.92 / 3**0.5, 2, 2 + 2.92 / 3**0.5], abs=5e-4)


def test_the_interval_holds_the_true_ratio_nine_times_in_ten():
    draw = random.Random(1).lognormvariate
    runs = [
        estimate([[draw(mean, 0.1) for _ in range(3)] for mean in (1, -1)]) for _ in range(2000)
    ]
    assert sum(run.low < 1 < run.high for run in runs) / 2000 == pytest.approx(0.9, abs=0.02)


@given(st.lists(st.lists(st.floats(0.01, 100), min_size=2, max_size=6), min_size=1, max_size=4))
def test_swapping_the_arms_inverts_the_estimate(groups):
    one, other = estimate(groups), estimate([[1 / r for r in group] for group in groups])
    assert [one.value * other.value, one.low * other.high] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("freedom", "outside", "tabled"), [(1, 0.1, 6.314), (4, 0.01, 4.604), (30, 0.1, 1.697)]
)
def test_students_t_is_that_of_the_tables(freedom, outside, tabled):
    assert student_t(freedom, outside) == pytest.approx(tabled, rel=1e-3)


def test_the_luckiest_of_many_equal_settings_seldom_beats_none():
    noise = random.Random(1).lognormvariate

    def speeds():
        return {streams: [100 * noise(0, 0.1) for _ in range(3)] for streams in (1, 4)}

    def winner():
        drafters = (arm(name, {length: speeds() for length in range(1, 6)}) for name in "ab")
        return choice(*drafters, baseline=speeds())[0]

    assert sum(winner() != "none" for _ in range(200)) / 200 <= 0.07


def test_output_is_not_called_unchanged_when_nothing_was_drafted():
    silent = arm("ngram", {2: [200, 201, 199]})
    assert "unchanged" in recommend(run_of(silent)).reason
    silent.verification.scenarios = []
    assert "unchanged" not in recommend(run_of(silent)).reason


def test_p95_is_the_nearest_rank():
    assert latency(range(1, 101)).model_dump() == {"median": 50.5, "p95": 95}


def test_the_fastest_drafter_and_length_win():
    ngram = arm("ngram", {2: [120, 122, 119], 8: [80, 82, 79]})
    eagle = arm("eagle", {2: [150, 153, 149], 4: [200, 201, 199], "auto": [170, 172, 169]})
    winner = recommend(run_of(ngram, eagle))
    assert (winner.drafter, winner.length, winner.ties) == ("eagle", 4, [])
    assert winner.speedup.value == pytest.approx(2, abs=0.01)
    assert winner.speculative_config == {"method": "ngram", "num_speculative_tokens": 4}


@pytest.mark.parametrize(
    ("speeds", "says"),
    [
        ([70, 72, 69], "No drafter beats none"),
        ([103, 104, 102], "a tie"),
        ([150, 85, 120], "More --repeats"),
    ],
    ids=["slower", "steady but too small", "large but within noise"],
)
def test_none_wins_unless_a_drafter_clearly_beats_it(speeds, says):
    winner = recommend(run_of(arm("ngram", {4: speeds})))
    assert (winner.drafter, winner.speculative_config) == ("none", None)
    assert says in winner.reason


def test_a_sure_gain_beats_a_larger_one_that_is_within_noise():
    assert choice(arm("ngram", {2: [120, 121, 119], 8: [300, 70, 140]})) == ("ngram", 2)


def test_repeats_are_paired_so_that_unlike_prompts_hide_no_gain():
    assert choice(arm("ngram", {4: [60, 121, 239]}), baseline=[50, 100, 200]) == ("ngram", 4)


def test_auto_wins_a_tie_and_vllm_is_given_the_best_fixed_length():
    speeds = {2: [150, 151, 149], 4: [200, 203, 198], "auto": [197, 196, 195]}
    winner = recommend(run_of(arm("eagle", speeds)))
    assert (winner.length, winner.ties) == ("auto", ["eagle at length 4"])
    assert winner.speculative_config["num_speculative_tokens"] == 4


@pytest.mark.parametrize(
    ("fast", "says"),
    [
        (arm("fast", {4: [300, 301, 299]}, passed=False), "fast failed the output check"),
        (arm("fast", {4: [300, 301]}, error="died"), "fast failed while it was measured"),
        (arm("fast", {4: [300, 301]}), "fast was not measured in full"),
        (arm("fast", {}, error="no weights"), "fast failed to start"),
    ],
)
def test_a_drafter_that_failed_is_never_recommended(fast, says):
    winner = recommend(run_of(fast, arm("sound", {4: [120, 121, 119]})))
    assert winner.drafter == "sound"
    assert says in winner.cautions[0]


def test_a_winner_that_loses_under_load_comes_with_a_caution():
    speeds = {4: {1: [300, 301, 299], 32: [80, 81, 79]}}
    winner = recommend(run_of(arm("eagle", speeds), baseline={1: STEADY, 32: STEADY}))
    assert winner.speedup.value == pytest.approx((3 * 0.8) ** 0.5, abs=0.01)
    assert "At concurrency 32 it is slower" in winner.cautions[0]


@pytest.mark.parametrize(
    ("alone", "crowded", "kept"),
    [
        ((150, 180, 200, 190), (130, 120, 90, 70), [0, 1, 4]),
        ((150, 200, 180, 170), (95, 90, 80, 70), [0, 2]),
        ((150, 200, 200, 200), (120, 130, 130, 110), [0, 2]),
        ((80, 95, 90, 70), (80, 95, 90, 70), [0, 2]),
    ],
    ids=["one for each load", "0 wins under load", "the shorter of equals", "only auto gains"],
)
def test_auto_keeps_0_and_the_fastest_length_at_each_load(alone, crowded, kept):
    speeds = {
        length: {1: [one] * 3, 32: [many] * 3}
        for length, one, many in zip((1, 2, 4, 8), alone, crowded, strict=True)
    }
    drafter = arm("a", speeds | {"auto": {1: [210] * 3, 32: [135] * 3}})
    winner = recommend(run_of(drafter, baseline={1: STEADY, 32: STEADY}))
    assert (winner.length, winner.candidate_lengths) == ("auto", kept)


def test_the_caution_about_a_load_follows_the_confirmation():
    swept = arm("a", {4: {1: [300, 301, 299], 32: [120, 121, 119]}})
    confirmed = arm("a", {4: {1: [300, 301, 299], 32: [80, 81, 79]}})
    results = run_of(swept, baseline={1: STEADY, 32: STEADY})
    assert recommend(results).cautions == []
    assert (
        "32 it is slower than no drafter: 0.80×"
        in recommend(results, confirmed=confirmed).cautions[0]
    )


def test_a_loser_that_wins_on_one_stream_is_pointed_out():
    speeds = {4: {1: [130, 131, 129], 32: [50, 51, 49]}}
    winner = recommend(run_of(arm("eagle", speeds), baseline={1: STEADY, 32: STEADY}))
    assert winner.drafter == "none"
    assert "at concurrency 1, eagle at length 4 looks faster: 1.30×" in winner.cautions[0]


def test_built_in_prompts_and_shortened_answers_are_owned_up_to():
    results = run_of()
    assert cautions_of_method(results) == []
    results.workload.source = None
    results.workload.sizes[0].shortened, results.workload.sizes[0].max_tokens = True, 24
    built_in, shortened = cautions_of_method(results)
    assert "--prompts" in built_in
    assert "24 tokens" in shortened


def test_an_unsteady_baseline_is_pointed_out():
    (caution,) = cautions_of_method(run_of(baseline=[100, 55, 98]))
    assert "from 55.0 to 100.0 tokens/s" in caution


def test_a_recorded_gain_wins_by_its_geometric_mean():
    results = read_results(RECORDED)
    # Both ran the same prompts, so the ratio of their geometric means is the speed-up.
    ngram, none = results.arm("ngram").measured("auto"), results.baseline.measurements
    gain = math.prod(m.tokens_per_second for m in ngram) / math.prod(
        m.tokens_per_second for m in none
    )
    winner = recommend(results)
    assert (winner.drafter, winner.length) == ("ngram", "auto")
    assert winner.speedup.value == pytest.approx(gain ** (1 / 6))
