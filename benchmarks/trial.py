"""The trial of two heads, simulated over seeded runs: python -m benchmarks.trial

Requests differ in length and in how well they are drafted, and the traffic's level wanders from
turn to turn. A head that is 10% better has 10% more accepted tokens a step.
"""

import statistics
from collections import Counter
from math import exp
from random import Random
from typing import NamedTuple

from draftgate.speculation.trial import Trial, turn_is_over

LENGTH = 3


class Traffic(NamedTuple):
    accepted: float
    """Tokens a step, of the old head."""
    spread: float
    """Of a request's own level, in its logarithm."""
    wander: float
    """The same for the level of a turn."""


TRAFFIC = {
    "narrow": Traffic(1.8, 0.15, 0.02),
    "varied": Traffic(1.0, 0.35, 0.1),
    "unsuited": Traffic(0.3, 0.4, 0.1),
}


def run(traffic: Traffic, gain: float, seed: int) -> tuple[str, int]:
    """The verdict, and the requests that it took."""
    dice, trial, level, requests = Random(seed), Trial(Random(-seed - 1)), 0.0, 0
    while True:
        level = 0.8 * level + dice.gauss(0, 0.6 * traffic.wander)
        accepted = drafts = finished = 0
        while not turn_is_over(drafts, finished, 1):
            own = min(traffic.accepted * exp(level + dice.gauss(0, traffic.spread)), 0.9 * LENGTH)
            mean, steps = own * (1 + gain * trial.is_new), 1 + int(dice.expovariate(1 / 60))
            # As if each draft were accepted whole or not at all, which is the noisiest case.
            accepted += max(
                0, round(dice.gauss(steps * mean, (steps * mean * (LENGTH - mean)) ** 0.5))
            )
            drafts, finished = drafts + steps, finished + 1
        requests += finished
        if verdict := trial.end_turn(accepted, drafts):
            return verdict, requests


def main() -> None:
    for name, traffic in TRAFFIC.items():
        for gain in (0.1, 0, -0.05, -0.3, -0.9):
            runs = [run(traffic, gain, seed) for seed in range(1000)]
            kept = Counter(verdict for verdict, _ in runs)["kept"] / len(runs)
            requests = statistics.median(count for _, count in runs)
            print(f"{name}, {gain:+.0%}: kept in {kept:.1%} of runs, after {requests:.0f} requests")


if __name__ == "__main__":
    main()
