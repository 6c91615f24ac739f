import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.speculation.counters import Counters
from draftgate.supervisor.counts import Labels, Ledger
from draftgate.supervisor.engine import canary

proposals = st.integers(1, 5).flatmap(lambda k: st.tuples(st.just(k), st.integers(0, k)))


def counted(length, accepted):
    return Counters(
        drafts=1,
        draft_tokens=length,
        accepted_tokens=accepted,
        position_draft_tokens=(1,) * length,
        position_accepted_tokens=tuple(int(i < accepted) for i in range(length)),
    )


@given(st.lists(proposals, min_size=1))
def test_figures_equal_those_worked_out_from_the_proposals(steps):
    total = sum((counted(*step) for step in steps), Counters())
    assert total.acceptance_rate == sum(a for _, a in steps) / sum(k for k, _ in steps)
    assert total.mean_accepted_length == pytest.approx(sum(a + 1 for _, a in steps) / len(steps))
    for position, rate in enumerate(total.position_acceptance_rates):
        reached = [accepted > position for length, accepted in steps if length > position]
        assert rate == sum(reached) / len(reached)
    assert (total + total) - total == total


def test_a_ratio_with_no_data_is_absent():
    nothing = Counters()
    assert (
        nothing.acceptance_rate is nothing.mean_accepted_length is nothing.tokens_per_step is None
    )


def test_gauges_cover_the_window_and_totals_everything():
    ledger, labels = Ledger(window=60), Labels("d", "ngram")
    ledger.open(labels, now=0)
    for second in range(1, 201):
        ledger.add(Counters(output_tokens=50 * (100 < second <= 104)), now=second)
        if second == 104:
            assert ledger.tokens_per_second(second) == 50
        if second == 120:
            assert ledger.tokens_per_second(second) == 0
            assert ledger.recent(second).output_tokens == 200
    assert ledger.recent(200).output_tokens == 0
    assert ledger.totals[labels].output_tokens == 200


@pytest.mark.parametrize(
    ("drafts", "length", "accepted", "warned"),
    [(90, 3, 3, True), (90, 3, 60, False), (60, 15, 40, False), (2, 3, 0, False)],
)
def test_the_canary_warns_only_of_a_drafter_that_predicts_nothing(drafts, length, accepted, warned):
    counts = Counters(drafts=drafts, draft_tokens=drafts * length, accepted_tokens=accepted)
    assert bool(canary.warning("d", counts)) == warned
