from hypothesis import given
from hypothesis import strategies as st

from draftgate.supervisor.admission.suspects import Suspects


def test_the_quarantine_runs_from_the_restart_and_a_relapse_renews_it():
    suspects = Suspects(100)
    assert suspects.failed({"killer": 1, "other": 0}, 2) is None
    assert suspects.failed({"killer": 3}, 4) == "killer"
    assert suspects.refused_for("killer", 900) == 100
    suspects.resume(1000, same_drafter=True)
    assert [suspects.refused_for("killer", now) for now in (1040, 1100)] == [60, 0]
    assert suspects.failed({"killer": 1200, "other": 1201}, 1202) == "killer"


def test_nobody_is_convicted_in_company_that_could_be_to_blame():
    suspects = Suspects(100)
    assert [suspects.failed({"long": 0, new: 1}, 2) for new in range(5)] == [None] * 5
    assert suspects.series == 1
    assert suspects.failed({"long": 3, "cleared": 0}, 4, exposed={"long"}) == "long"
    suspects.failed({"another": 5}, 6)
    assert suspects.series == 2


def test_an_unexplained_failure_is_forgotten_after_ten_minutes_of_service():
    for now, culprit in ((5599, "a"), (5600, None)):
        suspects = Suspects(100)
        suspects.failed({"a": 0}, 1)
        suspects.resume(5000, same_drafter=True)
        assert suspects.failed({"a": now}, now) == culprit


@given(st.lists(st.floats(0, 39), min_size=1, max_size=300))
def test_a_round_gives_every_suspect_its_time_and_ends_within_two_minutes(times):
    suspects, held = (
        Suspects(100),
        {key: -time_to_failure for key, time_to_failure in enumerate([*times, 0])},
    )
    for _ in range(2):
        suspects.failed(held, 0)
    found = suspects.next_round([*held, "new"])
    assert sorted(key for group in found.groups for key in group) == list(held)
    assert found.clears and found.turn > max(times)
    assert len(found.groups) > 1 and len(found.groups) * found.turn <= 120
