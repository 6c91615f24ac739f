from draftgate.supervisor.suspects import Suspects


def test_the_quarantine_runs_from_the_restart_and_a_relapse_renews_it():
    suspects = Suspects(100)
    assert suspects.failed({"killer": 1, "other": 0}, 2) is None
    assert suspects.failed({"killer": 3}, 4) == "killer"
    assert (suspects.refused_for("killer", 900), suspects.strikes("other", 900)) == (100, 0)
    suspects.resume(1000, same_drafter=True)
    assert [suspects.refused_for("killer", now) for now in (1040, 1100)] == [60, 0]
    assert suspects.failed({"killer": 1200, "other": 1201}, 1202) == "killer"


def test_nobody_is_convicted_on_a_failure_that_another_suspect_shares():
    suspects = Suspects(100)
    assert [suspects.failed({"a": 0, "b": 1}, now) for now in range(5)] == [None] * 5
    assert suspects.likelihood("b", 5) > suspects.likelihood("a", 5)
    assert suspects.failed({"a": 6, "new": 7}, 8) == "a"


def test_an_unexplained_failure_is_forgotten_after_ten_minutes_of_service():
    suspects = Suspects(100)
    suspects.failed({"a": 0}, 1)
    suspects.resume(5000, same_drafter=True)
    assert [suspects.strikes("a", now) for now in (5599, 5600)] == [1, 0]
