"""How far drafts are accepted after each kind of match: the copied ones, and the drafter's."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from operator import mul

from draftgate.speculation.lookup.matches import KINDS, NO_MATCH, Kind, Row

MEMORY = 100
"""Steps with a kind of match over which the evidence about it fades."""
TOO_LITTLE = 2.5
"""A source with fewer drafts than this to judge it by is tried again."""
PRIOR_WEIGHT = 2.0
_FIRST_RATE = {0: 0.5, 1: 0.5, 2: 0.4, 3: 0.5, 5: 0.65, 8: 0.85}
_STRETCHES = ((0, 1), (1, 4), (4, 2**16))
"""Positions that share a rate. A copy that has come some way is likely to go on."""


class _Rates:
    def __init__(self) -> None:
        self.tried, self.passed = [0.0] * len(_STRETCHES), [0.0] * len(_STRETCHES)

    def add(self, row: Row, count: int) -> None:
        reached = min(row.drafted, row.accepted + 1)
        for index, (first, end) in enumerate(_STRETCHES):
            if reached > first:
                self.tried[index] += count * (min(reached, end) - first)
                self.passed[index] += count * (min(row.accepted, end) - first)

    def fade(self) -> None:
        self.tried = [count * (1 - 1 / MEMORY) for count in self.tried]
        self.passed = [count * (1 - 1 / MEMORY) for count in self.passed]

    def by_position(self, prior: float, longest: int) -> list[float]:
        rates: list[float] = []
        for tried, passed, (first, end) in zip(self.tried, self.passed, _STRETCHES, strict=True):
            prior = (passed + PRIOR_WEIGHT * prior) / (tried + PRIOR_WEIGHT)
            rates += [prior] * (min(end, longest) - first)
        return rates


class Rates:
    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._rates = {
            (k, copied): _Rates() for k in (NO_MATCH, *KINDS) for copied in (False, True)
        }
        self._tokens: dict[tuple[Kind, bool], list[float]] = {}

    def observe(self, rows: Mapping[Row, int]) -> None:
        for kind in {row.kind for row in rows if row.drafted}:
            for key in ((kind, False), (kind, True)):
                self._rates[key].fade()
                self._tokens.pop(key, None)
        for row, count in rows.items():
            self._rates[row.kind, row.copied].add(row, count)

    def tokens(self, kind: Kind, copied: bool) -> list[float]:
        """The tokens that a step is expected to give, by the length of its draft."""
        if (tokens := self._tokens.get((kind, copied))) is None:
            plain = not copied and kind != NO_MATCH
            prior = self.tokens(NO_MATCH, False)[1] - 1 if plain else _FIRST_RATE[kind.size]
            rates = self._rates[kind, copied].by_position(prior, self._longest)
            tokens = self._tokens[kind, copied] = list(accumulate(accumulate([1.0, *rates], mul)))
        return tokens

    def is_untried(self, kind: Kind, copied: bool) -> bool:
        return self._rates[kind, copied].tried[0] < TOO_LITTLE


Lead = tuple[Kind, bool]
"""A request's last match, and whether its draft was accepted whole."""
NO_LEAD: Lead = (NO_MATCH, True)


def lead_of(row: Row) -> Lead:
    return NO_LEAD if row.kind == NO_MATCH else (row.kind, row.accepted >= row.drafted)


class Outlook:
    """Which matches will come, for an engine that must set its length before it knows."""

    def __init__(self) -> None:
        self._followed: dict[Lead, dict[Kind, float]] = {}

    def observe(self, pairs: Mapping[tuple[Lead, Kind], int]) -> None:
        """Counts requests by what was known of them when the length was set, and what came."""
        for lead in {lead for lead, _ in pairs}:
            counts = self._after(lead)
            for kind in counts:
                counts[kind] *= 1 - 1 / MEMORY
        for (lead, kind), count in pairs.items():
            counts = self._after(lead)
            counts[kind] = counts.get(kind, 0.0) + count

    def expect(self, leads: Counter[Lead]) -> dict[Kind, float]:
        """The number of requests with each kind of match."""
        expected: dict[Kind, float] = {}
        for lead, requests in leads.items():
            counts = self._after(lead)
            share = requests / sum(counts.values())
            for kind, count in counts.items():
                expected[kind] = expected.get(kind, 0.0) + share * count
        return expected

    def _after(self, lead: Lead) -> dict[Kind, float]:
        kind, goes_on = lead
        return self._followed.setdefault(lead, {kind if goes_on else NO_MATCH: 1.0})
