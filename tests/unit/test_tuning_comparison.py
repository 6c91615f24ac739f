from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.measuring.client import Output
from draftgate.measuring.comparison import compare
from draftgate.measuring.measurements import Scenario, Verification
from draftgate.tuning.report.terminal import verify_table

TOPS = [{1: -0.1, 9: -4.0}, {2: -0.75, 7: -0.875, 8: -3.75}, {3: -0.1, 9: -4.0}]
BASELINE = Output([1, 2, 3], "abc", "length", TOPS)


def against_baseline(tokens, text="abc", finish="length", tolerance=0.5):
    return compare("line 1", BASELINE, Output(tokens, text, finish), tolerance)


def test_the_same_output_is_no_difference():
    assert against_baseline([1, 2, 3]) is None


@pytest.mark.parametrize(
    ("token", "tolerance", "verdict", "margin", "bound"),
    [
        (7, 0.5, "tie", 0.125, False),
        (7, 0.1, "divergence", 0.125, False),
        (8, 0.5, "divergence", 3, False),
        (99, 0.5, "divergence", 3, True),
    ],
)
def test_the_targets_margin_tells_a_tie_from_a_divergence(token, tolerance, verdict, margin, bound):
    found = against_baseline([1, token, 9], tolerance=tolerance)
    assert (found.position, found.verdict, found.margin) == (1, verdict, margin)
    assert found.margin_is_lower_bound == bound


@pytest.mark.parametrize(
    ("tokens", "text", "finish"),
    [
        ([1, 2], "ab", "stop"),
        ([1, 2, 3, 4], "abc", "length"),
        ([1, 2, 3], "abX", "length"),
        ([1, 2, 3], "abc", "stop"),
    ],
    ids=["ends early", "runs past the limit", "other text", "other reason"],
)
def test_the_same_tokens_with_another_ending_diverge(tokens, text, finish):
    found = against_baseline(tokens, text, finish)
    assert (found.verdict, found.margin) == ("divergence", None)


def test_tokens_past_a_stop_string_matter_only_if_their_text_gets_out():
    stopped = replace(BASELINE, text="ab", finish="stop string")
    assert compare("", stopped, Output([1, 2, 3, 4, 5], "ab", "stop string"), 0.5) is None
    leaked = compare("", stopped, Output([1, 2, 3, 4, 5], "abcde", "stop string"), 0.5)
    assert (leaked.verdict, leaked.before, leaked.got[:3]) == ("divergence", "ab", "cde")


@given(st.lists(st.integers(0, 9), min_size=1), st.data())
def test_the_first_changed_token_is_the_one_reported(tokens, data):
    place = data.draw(st.integers(0, len(tokens) - 1))
    expected = Output(tokens, "", "length", [{token: -0.1, 10: -2.0} for token in tokens])
    got = Output([*tokens[:place], 10, *data.draw(st.lists(st.integers(0, 9)))], "", "length")
    assert compare("", expected, got, 0.5).position == place


@pytest.mark.parametrize(("token", "says"), [(7, "but for numeric ties"), (8, "FAILED")])
def test_only_a_divergence_fails_and_either_shows_its_place(token, says):
    difference = against_baseline([1, token]).model_copy(update={"before": "\x1b[2J\x9b"})
    scenario = Scenario(name="alone", requests=1, draft_tokens=3, differences=[difference])
    found = Verification(length=3, tolerance=0.5, passed=scenario.passed, scenarios=[scenario])
    table = verify_table("eagle", found)
    assert says in table
    assert "line 1, output token 1" in table
    assert table.replace("\n", "").isprintable()
