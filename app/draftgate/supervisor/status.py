"""What others may know of a model: one frozen value, and the states that it goes through."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from draftgate.config.schema import Model
from draftgate.messages.launch import EngineStats, LengthState
from draftgate.supervisor.commands import Swap
from draftgate.supervisor.engine import canary
from draftgate.supervisor.engine.diagnosis import Incident, StartError
from draftgate.supervisor.engine.process import EngineProcess
from draftgate.supervisor.setup import Choice, Setup

State = Literal["starting", "ready", "draining", "swapping", "restarting", "failed", "stopped"]

_REASONS = ("crash", "stall", "swap")
NEXT: dict[State, tuple[State, ...]] = {
    "starting": ("ready", "failed", "stopped"),
    "ready": ("draining", "restarting", "stopped"),
    "draining": ("ready", "swapping", "stopped"),
    "swapping": ("ready", "restarting", "failed", "stopped"),
    "restarting": ("ready", "swapping", "failed", "stopped"),
    "failed": ("swapping", "stopped"),
    "stopped": (),
}


class IllegalChange(RuntimeError):
    """A fault in draftgate itself."""


def check_change(name: str, state: State, new: State) -> None:
    if new not in NEXT[state]:
        expected = " or ".join(map(repr, NEXT[state])) or "no change"
        raise IllegalChange(f"{name} is '{state}': expected {expected}, but got '{new}'")


@dataclass(frozen=True)
class Status:
    model: Model
    state: State = "starting"
    setup: Setup | None = None
    """None until the check has run."""
    engine: EngineProcess | None = None
    has_served: bool = False
    is_blocked: bool = False
    """Whether a restart is waiting for the host to be mended."""
    start_warnings: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    restarts: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(_REASONS, 0))
    last_incident: Incident | None = None
    last_swap: Swap | None = None

    @property
    def choice(self) -> Choice | None:
        return self.setup.choice if self.setup else None

    @property
    def selected(self) -> str:
        return self.setup.selected if self.setup else self.model.drafter

    @property
    def drafter(self) -> str:
        """The one that serves."""
        return self.setup.choice.drafter if self.setup else self.selected

    @property
    def is_up(self) -> bool:
        return self.engine is not None and not self.engine.fault.done()

    @property
    def is_swapping(self) -> bool:
        return self.last_swap is not None and self.last_swap.finished is None

    @property
    def stats(self) -> EngineStats | None:
        """The last that the engine gave."""
        return self.engine.client.stats.value if self.engine else None

    @property
    def length(self) -> LengthState:
        return self.stats.length if self.stats else LengthState()

    @property
    def last_error(self) -> StartError | None:
        return self.last_incident.error if self.last_incident else None

    @property
    def fallen_back(self) -> bool:
        return self.drafter != self.selected

    @property
    def warnings(self) -> list[str]:
        """What is wrong with the engine that runs now."""
        warnings = []
        if stats := self.stats:
            warnings = [*self.start_warnings, *stats.warnings, *stats.length.notes]
            if (own := stats.counters.of_drafter).drafts and not canary.is_poor(own):
                warnings = canary.withdrawn(warnings)
        if self.fallen_back:
            warnings.append(
                f"serving without a drafter: the engine kept failing with '{self.selected}'. "
                "See last_error and the engine log, then select the drafter again"
            )
        return warnings
