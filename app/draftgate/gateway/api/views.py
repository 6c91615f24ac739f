"""The JSON of the admin routes."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from draftgate.config import fields
from draftgate.drafters.revisions.state import Event
from draftgate.messages.launch import LookupState, PatchState
from draftgate.speculation.setting import Length
from draftgate.supervisor.reload.report import ReloadReport
from draftgate.supervisor.status import State


class SourceFigures(BaseModel):
    draft_tokens: int
    accepted_tokens: int


class Figures(BaseModel):
    """Over the recent window. A ratio with no data is null."""

    proposal_gain_ratio: float | None
    """Tokens/s ÷ tokens/s with drafting off under the same load. Only with `auto`."""
    output_tokens_per_second: float
    acceptance_rate: float | None
    mean_accepted_length: float | None
    tokens_per_step: float | None
    proposal_length: float | None
    position_acceptance_rate: list[float | None]
    sources: dict[str, SourceFigures] = {}
    """Those that have drafted."""


class Moment(BaseModel):
    """One point of the recent history, covering the seconds since the point before."""

    time: float
    output_tokens_per_second: float
    acceptance_rate: float | None
    mean_accepted_length: float | None
    proposal_length: float | None


class DeclaredDrafter(BaseModel):
    name: str
    method: str | None
    model: str | None


class SwapView(BaseModel):
    previous: str
    requested: str
    outcome: Literal["running", "done", "failed"]
    error: str | None
    started: float
    finished: float | None


class CaptureView(BaseModel):
    dir: str
    share: float
    captured: int
    unstored: int
    """Not kept, since they said `store: false`."""
    dropped: int
    error: str | None


class TrialView(BaseModel):
    revision: str
    length: int
    pairs: int
    """Of turns, so far."""
    old_accepted: float | None
    new_accepted: float | None
    waiting: str | None
    """Why it makes no headway."""


class UpdatesView(BaseModel):
    dir: str
    revision: str
    """The one that is kept. `base` is the drafter's own checkpoint."""
    age_seconds: float | None
    """Since it was published."""
    pinned: bool
    trial: TrialView | None
    revisions: list[str]
    """Those in the folder, the oldest first."""
    history: list[Event]
    """Of all the replicas, the oldest first."""
    failures: dict[str, str]
    """Why each of these revisions is not loaded."""
    load_seconds: float | None
    """For which the last load of a revision held up the engine."""


class ModelView(BaseModel):
    name: str
    model: str
    aliases: list[str]
    state: State
    drafter: str
    """The drafter that serves; `none` after a fallback."""
    method: str
    selected_drafter: str
    fallback: bool
    drafters: list[DeclaredDrafter]
    num_speculative_tokens: Length
    current_length: int
    candidate_lengths: list[int]
    lookup: LookupState = LookupState()
    requests_in_flight: int
    restarts: dict[str, int]
    vllm_version: str | None
    warnings: list[str]
    last_error: str | None
    last_error_summary: str | None = None
    """What was going on, in a sentence."""
    last_error_time: float | None = None
    last_swap: SwapView | None
    capture: CaptureView | None = None
    """Null while capture is off."""
    updates: UpdatesView | None = None
    """Null unless the drafter that serves takes them."""
    figures: Figures
    history: list[Moment]
    tasks: list[str] = []
    """vLLM's names for what the model does. Empty until it has started."""
    routes: list[str] = []
    adapters: list[str] = []
    sleeping: bool = False
    patches: dict[str, PatchState] = {}
    """Each of our changes to vLLM. Empty while no engine runs."""


class ModelsView(BaseModel):
    models: list[ModelView]
    last_reload: ReloadReport | None = None


class DrafterChange(BaseModel):
    model_config = ConfigDict(extra="forbid")

    drafter: str | None = None
    num_speculative_tokens: fields.Length | None = None


class RevisionChange(BaseModel):
    model_config = ConfigDict(extra="forbid")

    revision: str | None = None
    pin: bool | None = None
