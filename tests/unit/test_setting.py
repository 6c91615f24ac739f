import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.speculation.setting import Setting, offered, opening


@pytest.mark.parametrize(
    ("length", "candidates", "start", "steered", "auto", "longest", "fixed"),
    [
        ("auto", [7, 0, 1, 5], 1, (0, 1, 5, 7), True, 7, 1),
        ("auto", [4], 4, (), False, 4, 4),
        ("auto", [], 3, (), False, 3, 3),
        (5, [], 5, (), False, 5, 5),
        (5, [0, 2], 5, (0, 2, 5), False, 5, 5),
        (0, [4, 8], 0, (0, 4, 8), False, 8, 4),
        (0, [], 0, (0,), False, 3, 3),
        (None, [], 3, (), False, None, None),
        (None, [2, 6], 2, (2, 6), False, 6, 2),
    ],
)
def test_what_a_drafter_of_length_3_gets(length, candidates, start, steered, auto, longest, fixed):
    setting = Setting.decide(length, 3, candidates)
    found = (setting.start, setting.steered, setting.auto, setting.longest, setting.fixed)
    assert found == (start, steered, auto, longest, fixed)


lengths = st.integers(0, 16)
declared = st.just(set()) | st.sets(lengths).filter(any)


@given(lengths | st.sampled_from(["auto", None]), st.integers(1, 16), declared)
def test_an_engine_starts_on_a_length_that_it_is_set_up_for(length, own, candidates):
    setting = Setting.decide(length, own, candidates)
    assert Setting.decide(length, setting.default, setting.candidates) == setting
    assert setting.fixed != 0
    if setting.steered:
        assert setting.start in setting.steered
        assert max(setting.steered) <= setting.longest
    if "auto" in offered(setting.candidates):
        assert opening(setting.steered, setting.start) in set(setting.steered) - {0}
