"""What the load generator measures. `tune` stores these: add a field only with a default."""

import math
from collections.abc import Sequence
from statistics import median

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
