"""Which request kills the engine, worked out from those that it held at each failure."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass

# Seconds of service after which a failure that nothing explained is forgotten.
_MEMORY = 600
_FIRST_ROUND_SECONDS, _ROUND_SECONDS = 5, 60


@dataclass
class _Record:
    failures: int = 0
    time_to_failure: float = math.inf
    """The shortest time from its entry to a failure. A killer needs no longer."""


@dataclass(frozen=True)
class Round:
    """Groups that enter a new engine in turn, before any other request."""

    groups: list[set[Hashable]]
    turn: float
    """Seconds after which the next group enters, if this one is still there."""
    clears: bool
    """Whether a group that outlasts its turn is innocent. If not, the round ends with that turn."""


class Suspects:
    """Requests are known by a key, which the copies of one share."""

    def __init__(self, quarantine: float) -> None:
        self.quarantine = quarantine
        self._records: dict[Hashable, _Record] = {}
        self._forget_at = math.inf
        self._refused_until: dict[Hashable, float] = {}
        self._in_every_failure: set[Hashable] = set()
        self.series = 0
        """Stays the same for as long as one request could explain every failure."""

    @property
    def has_suspect(self) -> bool:
        """Whether a request could explain the last failure."""
        return bool(self._in_every_failure)

    def refused_for(self, key: Hashable, now: float) -> float:
        """Seconds of quarantine left."""
        return max(0, min(self.quarantine, self._refused_until.get(key, now) - now))

    def failed(
        self, held: dict[Hashable, float], now: float, exposed: Collection[Hashable] = ()
    ) -> Hashable | None:
        """Takes the requests in the engine, with when each entered. Gives the one convicted.

        `exposed` are those whose company is no excuse.
        """
        if now >= self._forget_at:
            self._records.clear()
        self._forget_at = math.inf
        self._in_every_failure &= held.keys()
        if not self._in_every_failure:
            self._in_every_failure, self.series = set(held), self.series + 1
        for key, entered in held.items():
            record = self._records.setdefault(key, _Record())
            record.failures, record.time_to_failure = (
                record.failures + 1,
                min(record.time_to_failure, now - entered),
            )
        accused = [
            key
            for key in held
            if key in self._refused_until
            or self._records[key].failures >= (2 if len(held) == 1 else 3)
        ]
        if len(accused) != 1:
            return None
        [key] = accused
        if len(held) > 1 and key not in exposed and key not in self._refused_until:
            return None
        for each in held:
            del self._records[each]
        self._in_every_failure, self._refused_until[key] = {key}, math.inf
        return key

    def next_round(self, waiting: Collection[Hashable]) -> Round:
        """The likeliest killer goes first: the one that came last before a failure."""
        records = {key: self._records[key] for key in waiting if key in self._records}
        most = max((record.failures for record in records.values()), default=0)
        keys = [key for key, record in records.items() if record.failures == most]
        keys.sort(key=lambda key: records[key].time_to_failure)
        turn = 1 + 1.5 * records[keys[-1]].time_to_failure if keys else 0
        if most < 2 or turn > _ROUND_SECONDS:
            return Round([{key} for key in keys], _FIRST_ROUND_SECONDS, clears=False)
        size = math.ceil(len(keys) / max(2, _ROUND_SECONDS // turn))
        groups = [set(keys[start : start + size]) for start in range(0, len(keys), size)]
        return Round(groups, turn, clears=True)

    def clear(self, key: Hashable) -> None:
        self._refused_until.pop(key, None)
        self._records.pop(key, None)
        self._in_every_failure.discard(key)

    def resume(self, now: float, *, same_drafter: bool) -> None:
        """The clocks run from here, since a restart may take longer than they do."""
        self._forget_at = now + _MEMORY
        # Another drafter may cope with what this one did not.
        latest = now + self.quarantine * same_drafter
        self._refused_until = {key: min(end, latest) for key, end in self._refused_until.items()}
