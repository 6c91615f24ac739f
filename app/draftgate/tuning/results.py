"""`results.json`, a stored format: within a version, fields are only added, and with a default."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from draftgate.config.schema import NONE
from draftgate.errors import ConfigError
from draftgate.host.hardware import Hardware
from draftgate.measuring.measurements import Measurement, Size, Verification
from draftgate.speculation.setting import Length

FORMAT_VERSION = 1
SUFFIX_CACHE = "suffix_decoding_max_cached_requests"


class Workload(BaseModel):
    source: str | None
    """The prompt file's name; null for the built-in prompts."""
    prompts: int
    digest: str
    concurrency: list[int]
    repeats: int
    seconds: float
    max_tokens: int | None
    temperature: float
    raw: bool
    tolerance: float
    sizes: list[Size] = []


class OptionChange(BaseModel):
    option: str
    """`engine.NAME` or `env.NAME`."""
    baseline: Any
    value: Any


class Arm(BaseModel):
    """One engine: a drafter, or the baseline, which is named `none`."""

    name: str
    method: str
    digest: str
    """Of its configuration, so that a resumed run measures the same thing."""
    speculative_config: dict[str, Any] = {}
    """vLLM's, without the length."""
    changes: list[OptionChange] = []
    lengths: list[Length] = []
    candidates: list[int] = []
    """What `auto` chose among."""
    needs_longer: list[int] = []
    """Lengths at which vLLM runs this drafter only if a longer one is declared too."""
    warmed_on: int = 0
    """For suffix: the requests, none of them measured, whose answers it drafts from."""
    verification: Verification | None = None
    measurements: list[Measurement] = []
    error: str | None = None
    notes: list[str] = []

    def measured(self, length: Length, concurrency: int | None = None) -> list[Measurement]:
        at_length = (m for m in self.measurements if m.length == length)
        return [m for m in at_length if concurrency in (None, m.concurrency)]


class Estimate(BaseModel):
    """A ratio and its 90% confidence interval, which is null without repeats."""

    value: float
    low: float | None = None
    high: float | None = None


class Summary(BaseModel):
    """One drafter at one length, over all concurrencies."""

    drafter: str
    length: Length
    speedup: Estimate
    verdict: Literal["faster", "tie", "slower"]
    """Against no drafter."""
    eligible: bool
    """Whether it was measured in full and left the output unchanged."""
    acceptance_rate: float | None
    mean_accepted_length: float | None
    position_acceptance_rates: list[float | None]


class Recommendation(BaseModel):
    drafter: str
    length: Length | None = None
    candidate_lengths: list[int] = []
    """Those that the written config declares."""
    speedup: Estimate | None = None
    confirmed: bool = False
    """Whether `speedup` is that of the written config in an engine of its own, not the sweep's."""
    reason: str
    ties: list[str] = []
    cautions: list[str] = []
    speculative_config: dict[str, Any] | None = None
    """For `vllm serve`, which has no `auto`: there it holds the drafter's best fixed length."""


class Results(BaseModel):
    format_version: Literal[1] = 1
    started: str
    seconds: float = 0
    """Spent so far, over all the sittings of a resumed run."""
    name: str
    model: str
    software: dict[str, str]
    hardware: Hardware
    workload: Workload
    notes: list[str] = []
    incumbent: str | None = None
    """A drafter that stays selected unless another clearly beats it."""
    arms: list[Arm]
    confirmations: list[Arm] = []
    """An engine for each config that was up for recommendation, at its one length or `auto`."""
    summary: list[Summary] = []
    recommendation: Recommendation | None = None
    """Null until the run ends. It and `summary` follow from the measurements."""

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)

    @property
    def baseline(self) -> Arm:
        return self.arm(NONE)

    @property
    def drafters(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.name != NONE]

    @property
    def measurement_count(self) -> int:
        return sum(len(arm.measurements) for arm in (*self.arms, *self.confirmations))

    def missing(self, arm: Arm) -> list[tuple[int, Length, int]]:
        """The repeat, length and concurrency of each measurement still to be made."""
        done = {(m.repeat, m.length, m.concurrency) for m in arm.measurements}
        return [
            (repeat, length, concurrency)
            for repeat in range(self.workload.repeats)
            for length in arm.lengths
            for concurrency in self.workload.concurrency
            if (repeat, length, concurrency) not in done
        ]


def read_results(path: Path) -> Results:
    try:
        data = json.loads(path.read_bytes())
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ConfigError(
                f"{path} has format version {version}, and this draftgate reads up to "
                f"{FORMAT_VERSION}. Upgrade draftgate, or choose another --out"
            )
        return Results.model_validate(data)
    except (OSError, ValueError) as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise ConfigError(
            f"{path} is not a result of `draftgate tune` ({cause}). Move it away, or choose "
            "another --out"
        ) from error
