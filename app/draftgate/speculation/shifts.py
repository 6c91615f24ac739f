"""Notices when acceptance stops matching its forecast."""

from math import log

LARGE_SHIFT = 1.5
"""The shift in tokens per step that is looked for, in standard deviations."""
ODDS = 4.0
"""The shift looked for in the odds of accepting a first token, which suits small batches."""
ALARM = 8.0
"""The log-likelihood ratio that counts as proof, with one request."""
CROWD = 1.5
"""What that rises by with log(requests). A batch proves a change soon, and a false one is dear."""
HINT = 1.5
"""The ratio at which a rise is worth another look."""


class ChangeDetector:
    """Page's cumulative-sum test, for a rise and a fall of each kind."""

    def __init__(self) -> None:
        self._sums = [0.0] * 4
        self._runs = [0] * 4

    @property
    def rising(self) -> bool:
        """Whether the latest steps hint at a rise, short of proof."""
        return self._sums[0] > HINT

    def observe(self, surprise: float, requests: int, accepted: int, chance: float) -> int:
        """The number of steps since the change, or 0 if there has been none.

        `surprise` is the step's tokens against the forecast, in standard deviations. `accepted` of
        the requests had a first token accepted, each with the forecast `chance`.
        """
        surprise = max(-4.0, min(4.0, surprise))
        evidence = (
            LARGE_SHIFT * (surprise - LARGE_SHIFT / 2),
            LARGE_SHIFT * (-surprise - LARGE_SHIFT / 2),
            accepted * log(ODDS) - requests * log(1 + chance * (ODDS - 1)),
            -accepted * log(ODDS) - requests * log(1 + chance * (1 / ODDS - 1)),
        )
        sums, runs, alarm = self._sums, self._runs, ALARM + CROWD * log(requests)
        for index, weight in enumerate(evidence):
            total = sums[index] + weight
            if total > alarm:
                return runs[index] + 1
            sums[index], runs[index] = (total, runs[index] + 1) if total > 0 else (0.0, 0)
        return 0
