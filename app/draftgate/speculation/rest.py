"""When a drafter that keeps a cache is skipped, and when it gets a trial.

Every skipped step leaves a hole in the cache, so only a request that began after the drafter woke
shows what it can do.
"""

from collections.abc import Set
from typing import Literal

from draftgate.speculation.gain import Reading

SETTLE = 5.0
"""The busy seconds for which length 0 must stand before the drafter is skipped."""
TRIAL_BUDGET = 0.02
WAKING_BUDGET = 0.05
"""The share of the time that may go to trials; and after waking, to mending cached prompts and to
finding out whether enough requests are whole."""
STAKES = (2, 4, 2, 8)
"""What each trial in turn may lose before it ends, in steps. The high ones get past an answer's
opening, which can be harder to draft than the rest."""
TIE = 0.1
"""What a trial's step must gain to count as no loss, in steps. Timings are about this noisy, and
a drafter that seems to break even would otherwise be on trial for good."""

Phase = Literal["awake", "asleep", "trial"]


class Rest:
    def __init__(self) -> None:
        self.phase: Phase = "awake"
        self._at_zero = self._debt = 0.0  # seconds
        self._deficit = self._regret = self._pause = 0.0  # steps
        self._trials = 0
        self._first: Set[str] = frozenset()
        self._seen: set[tuple[int, int]] = set()

    @property
    def within_budget(self) -> bool:
        """Whether the budget has made up for the last trial or mending."""
        return self._debt <= 0

    @property
    def paused(self) -> bool:
        """Whether drafting has won, but would lose while so many requests have holes."""
        return self._pause > 0

    def notice(self, prompt_tokens: int, requests: int) -> None:
        """Takes a new request. Traffic of a kind that the drafter has not lost on is tried at once.

        A kind is a prompt's length to within a factor of two, and the load to within one of four.
        They are few, so the trials that this adds are too.
        """
        kind = prompt_tokens.bit_length(), (requests.bit_length() + 1) // 2
        if kind not in self._seen and self.phase == "asleep":
            self._debt, self._trials = 0.0, 1
        self._seen.add(kind)

    def advance(self, standing: int, engaged: bool, whole_requests: Set[str]) -> None:
        """Sets the phase of the next step. `standing` is the length in force, probes aside.

        It does not fall asleep while `engaged`: in a probe, or in mending a prompt.
        """
        if standing:
            self.phase, self._at_zero = "awake", 0.0
            self._seen.clear()
        elif self.phase == "awake":
            if self._at_zero >= SETTLE and not engaged:
                self.phase = "asleep"
        elif not (self.phase == "trial" and (engaged or self._pays(whole_requests))):
            self.phase = "asleep"
            if self.within_budget and whole_requests:
                self.phase, self._first, self._deficit = "trial", whole_requests, 0.0
                self._trials += 1

    def observe(self, reading: Reading, mending: float, holes: bool) -> None:
        """`mending` is the step's share that mended a prompt, and `holes` whether any are left."""
        self._at_zero += reading.busy
        if self.phase == "trial":
            self._debt += TIE * reading.busy - reading.saved
            self._deficit = max(0.0, self._deficit + reading.shortfall + TIE)
        else:
            self._debt += mending * reading.busy
        budget = WAKING_BUDGET if self.phase == "awake" else TRIAL_BUDGET
        self._debt = max(0.0, self._debt - budget * reading.busy)
        self._pace_waking(reading.regret if holes and self.phase == "awake" else None)

    def _pace_waking(self, regret: float | None) -> None:
        if regret is None:
            self._regret = self._pause = 0.0
            return
        self._regret, self._pause = max(0.0, self._regret + regret), self._pause - 1
        if self._regret > STAKES[0]:
            self._regret, self._pause = 0.0, self._regret / WAKING_BUDGET

    def _pays(self, whole_requests: Set[str]) -> bool:
        """A trial lasts while it pays, until the requests that began it have ended."""
        stake = STAKES[(self._trials - 1) % len(STAKES)]
        return self._deficit <= stake and not self._first.isdisjoint(whole_requests)
