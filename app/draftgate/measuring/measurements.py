"""What a run measures and verifies. `tune` stores these: add a field only with a default."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Literal

from pydantic import BaseModel, Field

from draftgate.speculation.counters import Counters
from draftgate.speculation.setting import Length


class Size(BaseModel):
    """The work in one measurement. It is the same for every drafter and length."""

    concurrency: int
    requests: int
    max_tokens: int
    shortened: bool
    """Whether `max_tokens` was lowered to fit the time."""
    expected_seconds: float
    """With no drafter."""


class Latency(BaseModel):
    """Seconds, over the requests of one measurement."""

    median: float
    p95: float


class Measurement(BaseModel):
    """Those with the same concurrency and repeat ran the same prompts."""

    length: Length
    concurrency: int
    repeat: int
    requests: int
    output_tokens: int = Field(gt=0)
    seconds: float
    tokens_per_second: float = Field(gt=0)
    """Concurrency × tokens ÷ the requests' summed durations: the rate with every stream busy."""
    time_to_first_token: Latency
    time_per_output_token: Latency | None
    counters: Counters


def latency(seconds: Sequence[float]) -> Latency:
    return Latency(median=median(seconds), p95=sorted(seconds)[math.ceil(0.95 * len(seconds)) - 1])


class Difference(BaseModel):
    """Where one request's output first departs from the baseline's."""

    verdict: Literal["tie", "divergence"]
    prompt: str
    """The prompt's place in its file."""
    position: int
    """The output token, from 0."""
    before: str = ""
    expected: str
    got: str
    margin: float | None = None
    """The target's logprob of the expected token minus that of the other. Null if none differs."""
    margin_is_lower_bound: bool = False
    is_draw: bool = False
    """Whether the tokens were sampled, with one seed. There is no margin then."""


class Scenario(BaseModel):
    name: str
    requests: int = 0
    tokens_compared: int = 0
    draft_tokens: int = 0
    differences: list[Difference] = []
    error: str | None = None
    """How the drafter's engine failed a request that the baseline answered."""
    note: str | None = None

    def count(self, verdict: str) -> int:
        return sum(difference.verdict == verdict for difference in self.differences)

    @property
    def passed(self) -> bool:
        return not self.error and not self.count("divergence")


class Verification(BaseModel):
    length: Length
    tolerance: float
    passed: bool
    scenarios: list[Scenario]

    @property
    def drafted(self) -> bool:
        """Without a draft token, a pass shows nothing."""
        return any(scenario.draft_tokens for scenario in self.scenarios)
