"""Metering: what the steps would have taken with no drafter, and whether it ever pays."""

from math import exp, inf
from typing import NamedTuple

from draftgate.speculation.costs import Curve, band_of
from draftgate.speculation.leads import Upkeep
from draftgate.speculation.step import Step

GAIN_DOUBT = 0.1
"""Beyond this, length 0 must be timed at a batch size before its steps count towards the gain."""
STALL = 2.0
"""Time beyond this many expected steps is a stall, which length 0 would have had too."""
PROMPT_MEMORY = 500
"""Steps over which prefill is weighed against decoding."""
MOST_REPLACED = 0.95
IDLE_GAIN = 0.05
"""A gain too small to pay for the memory that a drafter holds."""
IDLE_STEPS = 200
IDLE_SECONDS = 60.0
"""The fewest steps, and the least busy time, on which a drafter is called useless."""
IDLE_LOOK_BACK = 1800.0
"""The busy seconds over which that evidence fades."""


class Reading(NamedTuple):
    """One step against the same work with no drafter."""

    busy: float = 0.0
    """Its seconds, stalls aside."""
    saved: float = 0.0
    """The seconds that the drafter saved, lookup aside. Below 0, it lost them."""
    shortfall: float = 0.0
    """What drafting lost for a request with a whole cache, in steps with no drafter."""
    regret: float = 0.0
    """What it lost for the whole batch, against length 0 with the drafter on, in the same steps."""


class GainMeter:
    def __init__(self) -> None:
        self.seconds = self.plain_seconds = 0.0
        self.doubt = inf
        """Of the time of length 0 against the current length's, at the last decision."""
        self.band = 0
        """The band of batch sizes at that decision."""
        self._timed_bands: set[int] = set()
        self._share, self._upkeeps = 0.0, 0  # The drafter's share of a step at length 0.
        self._prefill = self._decoding = 0.0  # Their recent seconds, as with no drafter.
        self._replaced = 0.0  # The recent share of the drafter's drafts that a lookup replaced.
        self._drafting_shares: dict[int, float] = {}  # Its time by length, in plain steps.

    @property
    def upkeep(self) -> Upkeep:
        idle = self._share / (1 - self._share)
        prompts = idle * self._prefill / self._decoding if self._decoding else 0.0
        return Upkeep(idle, prompts, self._unused)

    def knows(self, band: int) -> bool:
        """Whether the time of length 0 is known in a band of batch sizes."""
        if band in self._timed_bands:
            return True
        return bool(self._timed_bands) and abs(band - self.band) <= 1 and self.doubt <= GAIN_DOUBT

    def timed_plain(self, step: Step) -> None:
        """Takes a step with no drafts whose time went into the curve."""
        self._timed_bands.add(band_of(step.requests))
        if step.upkeep:
            self._upkeeps = min(self._upkeeps + 1, 20)
            self._share += (step.upkeep / step.seconds - self._share) / self._upkeeps

    def read(self, step: Step, curve: Curve | None) -> Reading:
        """Counts a step. One with no decoding has no curve."""
        if not 0 < step.seconds < inf:
            return Reading()
        decoding = gained = plain = 0.0
        reading = Reading()
        if curve:
            cost, plain = exp(curve.value(step.draft_tokens / step.requests)), exp(curve.plain)
            tokens = step.tokens / step.requests
            expected = cost if step.length else cost + (step.upkeep or 0.0)
            decoding = min(step.seconds, expected * (1 if step.prefill else STALL))
            if step.length:
                gained = decoding * (tokens * plain / cost - 1)
                reading = self._drafting(step, decoding, cost, plain)
            else:
                gained = decoding * (tokens - 1) * plain / expected
            plain *= tokens
        prefill = step.seconds - decoding if step.prefill else 0.0
        mending = min(prefill, step.mending * step.seconds)
        prefill -= mending
        lost = mending + self._upkeep_of(step, prefill, decoding)
        self._weigh_prompts(prefill * (1 if step.upkeep == 0 else 1 - self._share), plain)
        extra = step.copying.extra_seconds if step.copying else 0.0
        if self.knows(band_of(step.requests) if curve else self.band):
            self.seconds += step.seconds + extra
            self.plain_seconds += step.seconds + gained - lost
        busy = max(0.0, decoding + prefill + mending + extra)
        return reading._replace(busy=busy, saved=reading.saved - lost)

    def _drafting(self, step: Step, decoding: float, cost: float, plain: float) -> Reading:
        """The drafter's own part. A draft that a lookup replaced cost time, and gave nothing."""
        own, unused = step.drafters_part, 0.0
        kept = own.requests / step.requests
        self._replaced += (1 - kept - self._replaced) / PROMPT_MEMORY
        if step.copying:
            share = step.copying.drafter_seconds / plain
            unused = (1 - kept) * share
            if not step.prefill:
                known = self._drafting_shares.get(step.length, share)
                self._drafting_shares[step.length] = known + (share - known) / 10

        def loss(part: Step, worth: float = 1.0) -> float:
            tokens = worth * part.tokens / part.requests if part.requests else cost / plain
            return kept * (cost / plain - tokens) + unused

        saved = -decoding * loss(own) * plain / cost
        regret = loss(own, 1 / (1 - self._share))
        return Reading(0.0, saved, loss(step.whole_requests or own), regret)

    def _unused(self, length: int) -> float:
        if not (shares := self._drafting_shares):
            return 0.0
        replaced = min(self._replaced, MOST_REPLACED)
        return shares[min(shares, key=lambda k: abs(k - length))] * replaced / (1 - replaced)

    def _upkeep_of(self, step: Step, prefill: float, decoding: float) -> float:
        """The drafter's time apart from drafting. It reads a prompt as it does a step at 0."""
        undrafted = prefill if step.length else prefill + decoding
        return undrafted * self._share if step.upkeep is None else min(step.upkeep, undrafted)

    def _weigh_prompts(self, prefill: float, decoding: float) -> None:
        keep = 1 - 1 / PROMPT_MEMORY
        self._prefill = self._prefill * keep + prefill
        self._decoding = self._decoding * keep + decoding


class Idleness:
    """How much of the recent busy time a drafter spent off, or gaining next to nothing."""

    def __init__(self) -> None:
        self.now = False
        self._steps = 0
        self._busy = self._idle = 0.0

    def add(self, seconds: float) -> None:
        keep = exp(-seconds / IDLE_LOOK_BACK)
        self._steps += 1
        self._busy = self._busy * keep + seconds
        self._idle = self._idle * keep + seconds * self.now

    @property
    def lasting(self) -> bool:
        enough = self._steps >= IDLE_STEPS and self._busy >= IDLE_SECONDS
        return enough and self._idle > 0.9 * self._busy
