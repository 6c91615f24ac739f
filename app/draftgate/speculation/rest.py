"""When a drafter that keeps a cache is skipped, and when it gets a trial.

Every skipped step leaves a hole in the cache, so only a request that began after the drafter woke,
a witness, shows what it can do.
"""

from collections.abc import Set
from typing import Literal

from draftgate.speculation.gain import Reading

SETTLE = 5.0
"""The busy seconds for which length 0 must stand before the drafter is skipped."""
TRIAL_BUDGET = 0.02
MENDING_BUDGET = 0.05
"""The share of the time that may go to trials, and to mending cached prompts after waking."""
STAKES = (2, 4, 2, 8)
"""What each trial in turn may lose before it ends, in steps. The high ones get past an answer's
opening, which can be harder to draft than the rest."""

Phase = Literal["awake", "asleep", "trial"]


class Rest:
    def __init__(self) -> None:
        self.phase: Phase = "awake"
        self._at_zero = self._debt = self._deficit = 0.0
        self._trials = 0
        self._first: Set[str] = frozenset()

    @property
    def solvent(self) -> bool:
        """Whether the budget has made up for the last trial or mending."""
        return self._debt <= 0

    def advance(self, standing: int, probing: bool, witnesses: Set[str]) -> None:
        """Sets the phase of the next step. `standing` is the length in force, probes aside."""
        if standing:
            self.phase, self._at_zero = "awake", 0.0
        elif self.phase == "awake":
            if self._at_zero >= SETTLE and not probing:
                self.phase = "asleep"
        elif not self._goes_on(witnesses):
            self.phase = "asleep"
            if self.solvent and witnesses:
                self.phase, self._first, self._deficit = "trial", witnesses, 0.0
                self._trials += 1

    def observe(self, reading: Reading, mending: float) -> None:
        """`mending` is the step's seconds that went to computing cached tokens again."""
        self._at_zero += reading.busy
        self._debt += mending
        if self.phase == "trial":
            self._debt -= reading.saved
            self._deficit = max(0.0, self._deficit + reading.shortfall)
        budget = MENDING_BUDGET if self.phase == "awake" else TRIAL_BUDGET
        self._debt = max(0.0, self._debt - budget * reading.busy)

    def _goes_on(self, witnesses: Set[str]) -> bool:
        """A trial lasts while it pays, until the requests that began it have ended."""
        if self.phase != "trial" or self._first.isdisjoint(witnesses):
            return False
        return self._deficit <= STAKES[(self._trials - 1) % len(STAKES)]
