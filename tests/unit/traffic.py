"""Simulated traffic for the length controller. Its best length follows from its construction."""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass

from draftgate.speculation.controller import Controller
from draftgate.speculation.step import Step

CANDIDATES = (0, 1, 2, 4, 8)


@dataclass(frozen=True)
class Traffic:
    accept: float
    """The chance for each draft token, given those before it."""
    token_cost: float
    """What a draft token adds to a step, in plain steps."""
    requests: int = 16
    proposes: float = 1.0
    plain_step: float = 0.02
    prefill_cost: float = 0.0
    """What a prefill token adds, in plain steps. Above 0, every step has some."""
    noise: float = 0.08

    def speed(self, length):
        tokens = 1 + self.proposes * sum(self.accept**i for i in range(1, length + 1))
        return tokens / (1 + self.token_cost * self.proposes * length)

    @property
    def best(self):
        return max(CANDIDATES, key=self.speed)


EASY = Traffic(accept=0.95, token_cost=0.05)
MIDDLING = Traffic(accept=0.6, token_cost=0.2)
HOPELESS = Traffic(accept=0.05, token_cost=0.3)


class Engine:
    """Verifies in each step the drafts chosen in the one before, and with `late` reports late."""

    def __init__(self, seed=0, start=4, late=0, candidates=CANDIDATES):
        self.controller = Controller(candidates, start)
        self.rng, self.length, self.late, self.unreported = random.Random(seed), start, late, []
        self.chosen, self.currents = [], []

    def run(self, traffic, steps, stall=lambda index: 0.0, steady=True):
        """Tokens per second ÷ those of length 0."""
        self.chosen, self.currents = [], []
        tokens = seconds = 0.0
        for index in range(steps):
            chosen = self.controller.choose(traffic.requests)
            proposals = sum(self.rng.random() < traffic.proposes for _ in range(traffic.requests))
            sizes = [1 + self._accepted(traffic) for _ in range(proposals)]
            sizes += [1] * (traffic.requests - proposals)
            cost = 1 + traffic.token_cost * self.length * proposals / traffic.requests
            took = traffic.plain_step * cost * self.rng.gauss(1, traffic.noise)
            prefill = self.rng.randint(100, 1500) if traffic.prefill_cost else 0
            extra = (
                prefill * traffic.prefill_cost * traffic.plain_step * self.rng.gauss(1, 0.15)
                if prefill
                else 0
            )
            drafted = {self.length: proposals} if self.length else {}
            held = steady and chosen == self.length
            self.unreported.append(
                Step(
                    self.length, drafted, Counter(sizes), took + extra + stall(index), held, prefill
                )
            )
            if len(self.unreported) > self.late:
                self.controller.observe(self.unreported.pop(0))
            tokens, seconds = tokens + sum(sizes) / traffic.requests, seconds + took
            self.length = chosen
            self.chosen.append(chosen)
            self.currents.append(self.controller.current)
        return tokens / seconds * traffic.plain_step

    def _accepted(self, traffic):
        return min(self.length, int(math.log(1 - self.rng.random(), traffic.accept)))

    @property
    def usual(self):
        return Counter(self.currents).most_common(1)[0][0]

    @property
    def switches(self):
        return sum(a != b for a, b in itertools.pairwise(self.currents))
