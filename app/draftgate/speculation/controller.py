"""Chooses the proposal length that gives the most tokens per second."""

from collections.abc import Sequence
from math import inf, sqrt

from draftgate.speculation.acceptance import Acceptance
from draftgate.speculation.costs import Costs, Curve, Timeable, band_of
from draftgate.speculation.gain import IDLE_GAIN, GainMeter, Idleness, Reading
from draftgate.speculation.leads import Leads, challenger, compare, winner
from draftgate.speculation.probing import HOLD, WATCH_GAP, Probe, Prober
from draftgate.speculation.step import Step

OPENING_STEPS = 5
"""Steps at the starting length before the first decision."""
LONGEST_HOLD = 16
"""The most steps between decisions, reached as the traffic and the batch size stay the same."""
REST = 8
"""Steps at the current length after a probe. Timings on both sides cancel the machine's drift."""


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
        self._lag = lag
        self._acceptance, self._costs = Acceptance(self.candidates), Costs(self.candidates)
        self._prober, self._meter, self._idleness = Prober(lag), GainMeter(), Idleness()
        self._leads: Leads = {}
        self._length, self._remaining = start, OPENING_STEPS
        self._steps = self._band = 0
        self._timeable = Timeable()
        # The latest step with a decision, a draft, and a change.
        self._decided = self._drafted_at = self._calm_since = 0

    @property
    def seconds(self) -> float:
        """The time of the steps so far."""
        return self._meter.seconds

    @property
    def plain_seconds(self) -> float:
        """What their tokens would have taken with no drafter."""
        return self._meter.plain_seconds

    @property
    def stays_off(self) -> bool:
        """Whether length 0 has won, or as good as tied, nearly all of the time."""
        return self._idleness.lasting

    def challenger(self) -> int:
        """The length most likely to beat the current one."""
        return challenger(self._leads) if self._leads else self.current

    def start_afresh(self, length: int) -> None:
        """For other weights in the drafter. What a step costs stays as it was."""
        self._acceptance, self._idleness = Acceptance(self.candidates), Idleness()
        self._leads, self._calm_since = {}, self._steps
        self.current = self._length = length or self.current
        self._remaining = OPENING_STEPS

    def choose(self, requests: int, may_probe: bool = True) -> int:
        """The length to draft after a step with this many requests."""
        if self._remaining <= 0 or (self._remaining > HOLD and self._has_moved(requests)):
            self._review(requests)
            self._length, self._remaining = self._decide(may_probe)
        self._remaining -= 1
        return self._length

    def observe(self, step: Step) -> Reading:
        """Learns from a step, and returns how it compares with no drafter."""
        curve = None
        if step.requests:
            self._steps += 1
            curve = self._costs.curve(step.requests, self._steps)
            self._learn_acceptance(step)
            self._learn_time(step, curve)
        reading = self._meter.read(step, curve)
        self._idleness.add(reading.busy)
        return reading

    def _decide(self, may_probe: bool) -> tuple[int, int]:
        """The next length, and the steps to hold it for."""
        if self._leads and (best := winner(self._leads)) is not None:
            self.current, self._leads = best, {}
            return best, HOLD + self._lag
        if self._length != self.current and not self._hopeful:
            return self.current, REST if self.current else WATCH_GAP
        if self._leads and may_probe and (probe := self._probe()):
            return probe
        return self.current, min(HOLD + self._calm // 32, LONGEST_HOLD)

    def _probe(self) -> Probe | None:
        prober, leads, band = self._prober, self._leads, self._band
        if not self.current:
            undrafted = inf if self._hopeful else self._steps - self._drafted_at
            probe = prober.explore(leads, band, self._calm)
            return probe or prober.watch(leads, self._calm, undrafted)
        return (
            (None if self._meter.knows(band) else prober.first_baseline(leads, band))
            or prober.better_baseline(leads, self._meter.doubt, ahead=True)
            or prober.explore(leads, band, self._calm)
            or prober.better_baseline(leads, self._meter.doubt, ahead=False)
        )

    def _review(self, requests: int) -> None:
        """Brings the estimates up to date with the steps since the last decision."""
        if self._has_moved(requests):
            self._calm_since = self._steps
        steps, self._decided = self._steps - self._decided, self._steps
        self._band = self._meter.band = band_of(requests)
        self._prober.earn(steps)
        self._acceptance.refresh(steps, requests)
        if not self._costs.measured:
            return
        curve, forecasts = self._costs.curve(requests, self._steps), self._acceptance.forecasts
        offered = {length: forecasts[length] for length in self.candidates}
        self._leads = leads = compare(offered, curve, self._meter.upkeep, self.current, requests)
        present = curve.at(forecasts[self.current].drafted)
        self._meter.doubt = sqrt(curve.doubt(curve.at(0), present))
        # A drafter gains no more than its tokens, whatever the noise in the timings says.
        gain = min(forecasts[self.current].tokens - 1, -leads[0].mean if 0 in leads else inf)
        self._idleness.now = 0 in self.candidates and gain < IDLE_GAIN

    def _learn_acceptance(self, step: Step) -> None:
        if not step.length:
            return
        judged = step.whole_requests or step.drafters_part
        if step.drafters_part.requests:
            self._drafted_at = self._steps
        if not judged.requests and self.current:
            # Holes only lower acceptance, so they can end drafting but must not keep it off.
            judged = step.drafters_part
        if judged.requests and self._acceptance.observe(judged) and self._decided:
            self._remaining, self._calm_since = 0, self._steps

    def _learn_time(self, step: Step, curve: Curve) -> None:
        if not (step.steady and self._timeable.takes(step.prefill, self._steps)):
            return
        if not step.length and step.upkeep is None:
            return
        # Length 0 is judged as it will be once it has settled: with the drafter skipped.
        seconds = step.seconds - (step.upkeep or 0.0)
        if 0 < seconds < inf:
            curve.observe(step.requests, step.draft_tokens / step.requests, step.prefill, seconds)
            if not step.draft_tokens:
                self._meter.timed_plain(step)

    @property
    def _calm(self) -> int:
        return self._steps - self._calm_since

    @property
    def _hopeful(self) -> bool:
        """Whether drafting is off, and the last look at it went better than forecast."""
        return not self.current and self._acceptance.rising

    def _has_moved(self, requests: int) -> bool:
        return self._decided > 0 and abs(band_of(requests) - self._band) > 1
