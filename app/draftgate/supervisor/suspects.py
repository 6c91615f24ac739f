"""Which request kills the engine, worked out from those that it held at each failure."""

import math
from collections.abc import Hashable

# Seconds of service after which a failure that nothing explained is forgotten.
_MEMORY = 600
ON_TRIAL = 2
"""With this many strikes, a request's next failure convicts it, whoever else is in the engine."""


class Suspects:
    """Requests are known by a key, which the copies of one share."""

    def __init__(self, quarantine: float) -> None:
        self._quarantine = quarantine
        self._unexplained: list[dict[Hashable, float]] = []
        self._forget_at = math.inf
        self._refused_until: dict[Hashable, float] = {}

    def strikes(self, key: Hashable, now: float) -> int:
        if key in self._refused_until:
            return ON_TRIAL
        if now >= self._forget_at:
            self._unexplained.clear()
        return sum(key in failure for failure in self._unexplained)

    def likelihood(self, key: Hashable, now: float) -> tuple[int, float]:
        """Among equals, the likeliest killer is the one that came last before the failure."""
        entered = next((failure[key] for failure in self._unexplained if key in failure), math.inf)
        return self.strikes(key, now), entered

    def refused_for(self, key: Hashable, now: float) -> float:
        """Seconds of quarantine left."""
        return max(0, min(self._quarantine, self._refused_until.get(key, now) - now))

    def failed(self, held: dict[Hashable, float], now: float) -> Hashable | None:
        """Takes the requests in the engine, with when each entered. Gives the one convicted."""
        enough = 1 if len(held) == 1 else ON_TRIAL
        accused = [key for key in held if self.strikes(key, now) >= enough]
        self._unexplained.append(held)
        self._forget_at = math.inf
        if len(accused) != 1:
            return None
        # That clears the others of every failure that it had a part in.
        self._unexplained = [each for each in self._unexplained if accused[0] not in each]
        self._refused_until[accused[0]] = math.inf
        return accused[0]

    def acquit(self, key: Hashable) -> None:
        self._refused_until.pop(key, None)
        for failure in self._unexplained:
            failure.pop(key, None)

    def resume(self, now: float, *, same_drafter: bool) -> None:
        """The clocks run from here, since a restart may take longer than they do."""
        self._forget_at = now + _MEMORY
        # Another drafter may cope with what this one did not.
        latest = now + self._quarantine * same_drafter
        self._refused_until = {key: min(end, latest) for key, end in self._refused_until.items()}
