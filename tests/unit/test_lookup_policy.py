"""Which matches are copied from and how far, on made-up engines whose best choice is known."""

import math
import random
from collections import Counter

import pytest

from draftgate.speculation.lookup.matches import NO_MATCH, Kind, Row
from draftgate.speculation.lookup.policy import Policy, Timing, at_fixed_length

LENGTHS, HEAD = (0, 1, 2, 3, 5, 7, 15), 3
SHORT, LONG = Kind("lookup", 2), Kind("lookup", 8)


class Engine:
    def __init__(self, is_shared, token_cost, seed=0):
        self.policy, self.dice = Policy(LENGTHS), random.Random(seed)
        self.is_shared, self.token_cost = is_shared, token_cost

    def run(self, kinds, copy_rates, head_rate, steps=400, head=HEAD):
        """How often each kind got each length of copy, 0 for the head, in the second half."""
        seen, requests = Counter(), len(kinds)
        choose = self.policy.choose_shared if self.is_shared else self.policy.choose_each
        for step in range(steps):
            choice, rows = choose(Counter(kinds), head, LENGTHS[-1]), []
            for kind in kinds:
                copied = choice.lengths.get(kind, 0)
                rate = copy_rates[kind] if copied else head_rate
                accepted = min(copied or head, int(math.log(1 - self.dice.random(), rate)))
                rows.append(Row(kind, bool(copied), copied or head, accepted))
                seen[kind, copied] += 2 * (step >= steps / 2) / steps / kinds.count(kind)
            verified = choice.length if self.is_shared else sum(r.drafted for r in rows) / requests
            seconds = 0.02 * (1 + self.token_cost * verified) * self.dice.gauss(1, 0.04)
            self.policy.observe(Counter(rows))
            self.policy.timed(Timing(requests, verified, 0, seconds, 0.0), head)
        return seen


both = pytest.mark.parametrize("is_shared", [True, False])
seeds = pytest.mark.parametrize("seed", range(3))


@both
@seeds
def test_a_sure_copy_goes_far_where_verifying_is_cheap(is_shared, seed):
    assert Engine(is_shared, 0.02, seed).run([LONG], {LONG: 0.95}, 0.6)[LONG, 15] > 0.9


@both
@seeds
def test_it_stays_short_where_verifying_is_dear(is_shared, seed):
    seen = Engine(is_shared, 0.5, seed).run([LONG] * 8, {LONG: 0.75}, 0.4)
    assert sum(seen[LONG, length] for length in (1, 2, 3)) > 0.85


@both
@seeds
def test_a_match_that_is_worse_than_the_head_is_left_to_the_head(is_shared, seed):
    seen = Engine(is_shared, 0.03, seed).run([SHORT, LONG], {SHORT: 0.3, LONG: 0.95}, 0.8)
    assert seen[SHORT, 0] > 0.9 and seen[LONG, 0] < 0.05


@both
def test_beside_a_resting_head_that_same_match_is_copied_from(is_shared):
    assert Engine(is_shared, 0.03).run([SHORT], {SHORT: 0.3}, 0.8, head=0)[SHORT, 0] < 0.1


@seeds
def test_one_copy_does_not_stretch_a_large_batch_that_shares_its_length(seed):
    kinds = [LONG, *[NO_MATCH] * 63]
    assert Engine(True, 0.1, seed).run(kinds, {LONG: 0.95}, 0.7)[LONG, HEAD] > 0.9
    assert Engine(False, 0.1, seed).run(kinds, {LONG: 0.95}, 0.7)[LONG, 15] > 0.9


@both
def test_it_follows_a_change_of_traffic(is_shared):
    engine = Engine(is_shared, 0.03)
    assert engine.run([SHORT], {SHORT: 0.2}, 0.8, 1000)[SHORT, 0] > 0.9
    assert engine.run([SHORT], {SHORT: 0.9}, 0.2, 300)[SHORT, 0] < 0.1


def test_a_fixed_length_copies_from_three_tokens_on_and_no_further_than_that_length():
    lengths = at_fixed_length(4).lengths
    assert {kind.size for kind in lengths} == {3, 5, 8} and set(lengths.values()) == {4}
    assert not at_fixed_length(0).lengths
