"""Probing: when a few steps at another length are worth what they lose."""

from math import erfc, exp, pi, sqrt
from typing import NamedTuple

from draftgate.speculation.leads import Lead, Leads

HOLD = 3
"""Timed steps in a probe, and the fewest steps between decisions."""
LONGEST_PROBE = 8
CHEAP = 0.25
"""Near ties need many timings, so a probe is made longer while it loses under this many steps."""
BUDGET = 0.008
"""The share of throughput that probes may be expected to cost."""
SAVINGS = 4.0
"""The most unspent budget that is kept, in steps."""
LEAST_LOSS = 0.015
"""What a probe's step is charged even if it looks free."""
HORIZON = 2500
LEAST_HORIZON = 30
"""Steps over which a probe must pay for itself: on calm traffic, and just after a change."""
LOOK_AHEAD = 60
"""Probes are valued by what this many of their steps would teach."""
UNTRIED_FAR_OFF = 0.2
"""The chance that a length never probed at this batch size is thrice as uncertain as it seems."""

BASELINE_DOUBT = 0.03
"""Length 0 is timed until its cost is known this well, for the gain ratio."""
BASELINE_BUDGET = 0.006
"""The share of throughput that this may cost. It is apart from the probes', so that it cannot
crowd out a faster length."""
BASELINE_SAVINGS = 0.5
"""Its most unspent budget, in steps. A better timing is never urgent, so they come singly."""

WATCH_BUDGET = 0.003
EAGER_WATCH_BUDGET = 0.025
"""At length 0 nothing shows a change of traffic, so single steps draft to look for one. They may
cost this share of throughput: on calm traffic, and just after a change."""
WATCH_GAP = 6
"""The fewest steps between them."""


class Probe(NamedTuple):
    length: int
    steps: int


class Prober:
    """Keeps the budgets. Each method returns a probe that it has paid for, or None."""

    def __init__(self, lag: int) -> None:
        self._lag = lag
        self._credit, self._baseline_credit = SAVINGS, BASELINE_SAVINGS
        self._tried: set[tuple[int, int]] = set()

    def earn(self, steps: int) -> None:
        self._credit = min(SAVINGS, self._credit + BUDGET * steps)
        baseline_credit = self._baseline_credit + BASELINE_BUDGET * steps
        self._baseline_credit = min(BASELINE_SAVINGS, baseline_credit)

    def first_baseline(self, leads: Leads, band: int) -> Probe | None:
        """Length 0, once in each band, since the gain ratio cannot do without it."""
        if (band, 0) in self._tried:
            return None
        self._tried.add((band, 0))
        return self._baseline(leads)

    def better_baseline(self, leads: Leads, doubt: float, ahead: bool) -> Probe | None:
        """Length 0 again. To go ahead of exploring it needs all its savings: they take turns."""
        due = doubt > BASELINE_DOUBT and self._baseline_credit >= (BASELINE_SAVINGS if ahead else 0)
        return self._baseline(leads) if due else None

    def explore(self, leads: Leads, band: int, calm: int) -> Probe | None:
        """The length that promises most for its loss, if it would pay within the horizon."""
        if self._credit <= 0:
            return None
        promise = {k: _promise(lead, (band, k) in self._tried) for k, lead in leads.items()}
        length = max(leads, key=lambda k: promise[k] / (_loss(leads[k]) + 0.02))
        loss, horizon = _loss(leads[length]), min(HORIZON, LEAST_HORIZON + 2 * calm)
        if promise[length] * horizon <= loss * (HOLD + self._lag):
            return None
        probe = Probe(length, max(HOLD, min(LONGEST_PROBE, int(CHEAP / loss))) + self._lag)
        self._credit -= loss * probe.steps
        self._tried.add((band, length))
        return probe

    def watch(self, leads: Leads, calm: int, undrafted: float) -> Probe | None:
        """The cheapest length, once enough steps have gone by with no draft."""
        length = min(leads, key=lambda k: _loss(leads[k]))
        budget = max(WATCH_BUDGET, EAGER_WATCH_BUDGET / (1 + calm / 100))
        gap = max(WATCH_GAP, _loss(leads[length]) * self._lag / budget)
        return Probe(length, self._lag) if undrafted >= gap else None

    def _baseline(self, leads: Leads) -> Probe | None:
        if 0 not in leads:
            return None
        probe = Probe(0, HOLD + self._lag)
        self._baseline_credit -= _loss(leads[0]) * probe.steps
        return probe


def _loss(lead: Lead) -> float:
    """The time that one step of a probe is expected to waste, in current steps."""
    return max(1 - exp(lead.mean), LEAST_LOSS) * lead.slowness + lead.upkeep


def _promise(lead: Lead, tried: bool) -> float:
    """The gain expected from choosing after some probes, over choosing now."""

    def gain(deviation: float) -> float:
        learned = deviation**2 / sqrt(deviation**2 + lead.noise / LOOK_AHEAD)
        return _upside(-abs(lead.mean), learned)

    return gain(lead.deviation) + (0.0 if tried else UNTRIED_FAR_OFF * gain(3 * lead.deviation))


def _upside(mean: float, deviation: float) -> float:
    """The mean of max(0, x) for a normal x."""
    z = mean / deviation
    return deviation * (exp(-z * z / 2) / sqrt(2 * pi) + z * erfc(-z / sqrt(2)) / 2)
