"""Chooses the proposal length that gives the most tokens per second."""

from collections.abc import Sequence
from math import erfc, exp, inf, log, pi, sqrt
from typing import NamedTuple

from draftgate.speculation.acceptance import Acceptance, Forecast
from draftgate.speculation.costs import Costs, Curve, Weights, band_of
from draftgate.speculation.step import Step

OPENING_STEPS = 5
"""Steps at the starting length before the first decision."""
HOLD = 3
"""Timed steps in a probe, and the fewest steps between decisions."""
LONGEST_HOLD = 16
"""The most steps between decisions, reached as the traffic and the batch size stay the same."""
REST = 8
"""Steps at the current length after a probe. Timings on both sides cancel the machine's drift."""
PATIENCE = 3
"""Steps with prefill blur a timing, so they count only after this many in a row, as under load."""
MARGIN = 0.005
CONFIDENCE = 0.7
"""To take over, a length must lead by the margin plus this many standard deviations."""

BUDGET = 0.008
"""The share of throughput that probes may be expected to cost."""
SAVINGS = 4.0
"""The most unspent budget that is kept, in steps."""
LEAST_LOSS = 0.03
"""What a probe's step is charged even if it looks free."""
HORIZON = 600
LEAST_HORIZON = 30
"""Steps over which a probe must pay for itself: on calm traffic, and just after a change."""
LOOK_AHEAD = 12
"""Probes are valued by what this many of their steps would teach."""
FAR_OFF = 0.012
UNTRIED_FAR_OFF = 0.2
"""The chance that an estimate is three times as uncertain as it seems, and the same for a length
that has not been probed in this band of batch sizes."""
BASELINE_DOUBT = 0.05
"""Length 0 is timed until its cost is known this well, for the gain ratio."""
BASELINE_BUDGET = 0.006
"""The share of throughput that this may cost. It is apart from the probes', so that it cannot
crowd out a faster length."""
GAIN_DOUBT = 0.1
"""Beyond this, length 0 must be timed at a batch size before its steps count towards the gain."""
STALL = 2.0
"""Time beyond this many expected steps is a stall, which length 0 would have had too."""

WATCH_BUDGET = 0.003
EAGER_WATCH_BUDGET = 0.025
"""At length 0 nothing shows a change of traffic, so single steps draft to look for one. They may
cost this share of throughput: on calm traffic, and just after a change."""
WATCH_GAP = 6
"""The fewest steps between them."""
IDLE_GAIN = 0.05
"""A gain over length 0 too small to pay for a drafter that runs at length 0 as well."""
IDLE_MEMORY = 20_000
IDLE_STEPS = 200
"""Steps that `stays_off` looks back, and the fewest that it needs."""


class _Lead(NamedTuple):
    """A length against the current one, in log(tokens per second)."""

    mean: float
    deviation: float
    slowness: float
    """Its step's time, in steps of the current length."""
    noise: float
    """The variance of what one step of it measures."""
    far_off: float

    @property
    def loss(self) -> float:
        """The time that one step of a probe is expected to waste, in current steps."""
        return max(1 - exp(self.mean), LEAST_LOSS) * self.slowness

    @property
    def promise(self) -> float:
        """The gain expected from some probes, allowing that the estimate may be far off."""
        return self._gain(self.deviation) + self.far_off * self._gain(3 * self.deviation)

    def _gain(self, deviation: float) -> float:
        learned = deviation**2 / sqrt(deviation**2 + self.noise / LOOK_AHEAD)
        return _upside(-abs(self.mean), learned)


def _upside(mean: float, deviation: float) -> float:
    """The mean of max(0, x) for a normal x."""
    z = mean / deviation
    return deviation * (exp(-z * z / 2) / sqrt(2 * pi) + z * erfc(-z / sqrt(2)) / 2)


class Controller:
    """Call `choose` for each step, and `observe` when a step ends. It keeps no clock.

    `lag` is the number of steps from choosing a length to verifying its drafts.
    """

    def __init__(self, candidates: Sequence[int], start: int, lag: int = 1) -> None:
        self.candidates = tuple(sorted(set(candidates)))
        if len(self.candidates) < 2 or start not in self.candidates:
            raise ValueError(f"need two or more lengths that include {start}, not {candidates}")
        self.current = start
        """The length in force, probes aside."""
        self.seconds = 0.0
        self.plain_seconds = 0.0
        """The time of the steps so far, and what their tokens would have taken at length 0."""
        self._lag = lag
        self._acceptance = Acceptance(self.candidates)
        self._costs = Costs(self.candidates)
        self._length = start
        self._remaining = OPENING_STEPS
        self._steps = self._band = 0
        # The latest step with a decision, a draft, a timing without prefill, and a change.
        self._decided = self._drafted_at = self._clean_at = self._calm_since = 0
        self._credit = self._baseline_credit = SAVINGS
        self._tried: set[tuple[int, int]] = set()
        self._plain_bands: set[int] = set()
        self._baseline_doubt = inf
        self._recent_steps = self._recent_idle = 0.0

    @property
    def stays_off(self) -> bool:
        """Whether length 0 has won, or as good as tied, nearly all of the time."""
        return self._recent_steps >= IDLE_STEPS and self._recent_idle > 0.9 * self._recent_steps

    def choose(self, requests: int) -> int:
        """The length to draft after a step with this many requests."""
        if self._remaining <= 0 or (self._remaining > HOLD and self._has_moved(requests)):
            self._decide(requests)
        self._remaining -= 1
        return self._length

    def observe(self, step: Step) -> None:
        requests = step.requests
        if not requests:
            self._account(self._band, step.seconds, step.seconds)
            return
        self._steps += 1
        if step.length:
            self._drafted_at = self._steps
        if self._acceptance.observe(step) and self._decided:
            self._remaining, self._calm_since = 0, self._steps
        band, curve = band_of(requests), self._costs.curve(requests, self._steps)
        drafted = step.draft_tokens / requests
        if step.steady and not step.prefill:
            self._clean_at = self._steps
        usable = step.steady and (not step.prefill or self._steps - self._clean_at > PATIENCE)
        if usable and 0 < step.seconds < inf:
            curve.observe(requests, drafted, step.prefill, step.seconds)
            if not drafted:
                self._plain_bands.add(band)
        # Prefill takes as long at any length, so only the decoding part of a step is scaled.
        cost = curve.value(drafted)
        decoding = min(step.seconds, exp(cost) * (1 if step.prefill else STALL))
        gain = step.tokens / requests * exp(curve.plain - cost)
        self._account(band, step.seconds, step.seconds + decoding * (gain - 1))

    def _has_baseline(self, band: int) -> bool:
        # The doubt dates from the last decision, so it says nothing of a distant batch size.
        inferred = abs(band - self._band) <= 1 and self._baseline_doubt <= GAIN_DOUBT
        return inferred or band in self._plain_bands

    def _account(self, band: int, seconds: float, plain_seconds: float) -> None:
        if self._has_baseline(band) and 0 < seconds < inf:
            self.seconds += seconds
            self.plain_seconds += plain_seconds

    def _has_moved(self, requests: int) -> bool:
        return self._decided > 0 and abs(band_of(requests) - self._band) > 1

    def _decide(self, requests: int) -> None:
        if self._has_moved(requests):
            self._calm_since = self._steps
        self._band = band_of(requests)
        steps, self._decided = self._steps - self._decided, self._steps
        self._credit = min(SAVINGS, self._credit + BUDGET * steps)
        self._baseline_credit = min(SAVINGS, self._baseline_credit + BASELINE_BUDGET * steps)
        self._acceptance.refresh(steps, requests)
        curve = self._costs.curve(requests, self._steps)
        probed = self._length != self.current
        calm = (self._steps - self._calm_since) // 32
        self._length, self._remaining = self.current, min(HOLD + calm, LONGEST_HOLD)
        if not self._costs.measured:
            return
        leads = self._leads(curve, requests)
        if self._plain_bands:
            present = curve.at(self._acceptance.forecasts[self.current].drafted)
            self._baseline_doubt = sqrt(curve.doubt(curve.at(0), present))
        idle = self.current == 0 or (0 in leads and leads[0].mean > -IDLE_GAIN)
        keep = (1 - 1 / IDLE_MEMORY) ** steps
        self._recent_steps = self._recent_steps * keep + steps
        self._recent_idle = self._recent_idle * keep + steps * idle
        best = max(leads, key=lambda k: leads[k].mean - CONFIDENCE * leads[k].deviation)
        if leads[best].mean - CONFIDENCE * leads[best].deviation > MARGIN:
            self.current = self._length = best
            self._remaining = HOLD + self._lag
        elif probed and not (self.current == 0 and self._acceptance.rising):
            self._remaining = REST if self.current else WATCH_GAP
        else:
            self._probe(leads)

    def _probe(self, leads: dict[int, _Lead]) -> None:
        steps, calm = HOLD + self._lag, self._steps - self._calm_since
        length = max(leads, key=lambda k: leads[k].promise / (leads[k].loss + 0.02))
        horizon = min(HORIZON, LEAST_HORIZON + 2 * calm)
        worthwhile = leads[length].promise * horizon > leads[length].loss * steps
        worthwhile = worthwhile and self._credit > 0
        first_timing = not self._has_baseline(self._band) and (self._band, 0) not in self._tried
        retiming = self._baseline_doubt > BASELINE_DOUBT and self._baseline_credit > 0
        if 0 in leads and (first_timing or (retiming and not worthwhile)):
            self._baseline_credit -= leads[0].loss * steps
            self._tried.add((self._band, 0))
            self._length, self._remaining = 0, steps
        elif worthwhile:
            self._credit -= leads[length].loss * steps
            self._tried.add((self._band, length))
            self._length, self._remaining = length, steps
        elif self.current == 0:
            length = min(leads, key=lambda k: leads[k].loss)
            budget = max(WATCH_BUDGET, EAGER_WATCH_BUDGET / (1 + calm / 100))
            gap = max(WATCH_GAP, leads[length].loss * self._lag / budget)
            if self._steps - self._drafted_at >= gap or self._acceptance.rising:
                self._length, self._remaining = length, self._lag

    def _leads(self, curve: Curve, requests: int) -> dict[int, _Lead]:
        forecasts = self._acceptance.forecasts
        ours = forecasts[self.current]
        our_point, our_cost = _cost(curve, ours, requests)
        leads = {}
        for length in self.candidates:
            if length != self.current:
                theirs = forecasts[length]
                point, cost = _cost(curve, theirs, requests)
                # Two lengths share their first positions, and so the error of those.
                doubt = (sqrt(theirs.doubt) - sqrt(ours.doubt)) ** 2
                doubt += theirs.bias + ours.bias + curve.doubt(point, our_point)
                mean = log(theirs.tokens / ours.tokens * our_cost / cost)
                noise = curve.noise + theirs.spread / theirs.tokens**2 / requests
                far_off = FAR_OFF if (self._band, length) in self._tried else UNTRIED_FAR_OFF
                leads[length] = _Lead(mean, sqrt(doubt) + 1e-6, cost / our_cost, noise, far_off)
        return leads


def _cost(curve: Curve, forecast: Forecast, requests: int) -> tuple[Weights, float]:
    """A step's expected time. In a small batch, some steps have no proposal at all."""
    some = 1 - (1 - forecast.drafting) ** requests
    drafted = forecast.drafted / some if some else 0.0
    point = [(index, weight * some) for index, weight in curve.at(drafted) if weight]
    if some < 1:
        point.append((0, 1 - some))
    return point, some * exp(curve.value(drafted)) + (1 - some) * exp(curve.plain)
