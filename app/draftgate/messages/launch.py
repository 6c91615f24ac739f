"""What the supervisor and an engine process tell each other."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from draftgate.messages.tenants import Usage
from draftgate.speculation.counters import Counters
from draftgate.speculation.setting import Length, Setting

CONTROL_PREFIX = "/draftgate/"
NAMES_ROUTE = "/draftgate/names"
"""Sets the names that the base model answers to. Its answers carry the first."""
STATS_ROUTE = "/draftgate/stats"
LENGTH_ROUTE = "/draftgate/length"
ABILITIES_ROUTE = "/draftgate/abilities"
ENGINE_SCHEMA = "/engine/openapi.json"
"""The gateway's path for an engine's /openapi.json."""
LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

PatchState = Literal["applied", "not needed", "failed"]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Speculation(Message):
    """A drafter with everything filled in."""

    method: str
    """Our name for the method, which labels the metrics."""
    learned: bool
    """Whether drafts come from trained weights, so that accepting nothing means a fault."""
    vllm_config: dict[str, Any]
    """vLLM's `--speculative-config`, without the length."""
    length: Length | None
    """The length to start with. None leaves it to vLLM."""
    default_length: int
    """The checkpoint's or method's own length, used where `auto` cannot apply."""
    candidates: tuple[int, ...] = ()
    """The lengths that can be set live, ascending. Empty for a plain fixed length."""
    lookup: bool | None = False
    """None: on while the length is `auto`."""
    lookup_length: int = 0
    """How far a lookup may draft, if that is beyond the candidates."""
    no_copies: str | None = None
    """Why neither a lookup nor a prediction may replace this drafter's drafts."""
    updates: str | None = None
    """The folder of the head's revisions."""

    @property
    def setting(self) -> Setting:
        return Setting.decide(self.length, self.default_length, self.candidates)


class Launch(Message):
    """All that an engine process needs to start."""

    place: str
    """The model's place in the config, for error messages."""
    model: str
    name: str
    options: dict[str, Any]
    drafter: str
    speculation: Speculation | None
    per_request_length: bool
    max_stored_bytes: int
    metrics_window: float
    cpu_share: int
    """The number of engines that share this host's cores."""
    socket: str


class LookupState(Message):
    on: bool = False
    """Whether drafts are copied from a request's own text."""
    takes_predictions: bool = False
    reason: str | None = "there is no drafter"
    """Why either of those is not so."""
    shortest_match: int | None = None
    length: int | None = None
    """With `shortest_match`, what the last step that could copy allowed."""


class LengthState(Message):
    """How an engine sets its proposal length."""

    setting: Length = 0
    """What is in force, which differs from the config where `auto` cannot apply."""
    candidates: tuple[int, ...] = ()
    """The lengths that can be set live."""
    current: int = 0
    """The length chosen now, probes aside."""
    gain_ratio: float | None = None
    """`auto` only: tokens/s ÷ tokens/s at length 0 under the same load."""
    notes: tuple[str, ...] = ()
    """Warnings for the operator: why `auto` does not apply, or advice."""
    lookup: LookupState = LookupState()


class LengthChange(Message):
    length: Length


class Abilities(Message):
    """The answer of `ABILITIES_ROUTE`."""

    tasks: tuple[str, ...]
    routes: frozenset[str]
    """Each as its method and its path."""
    stores_responses: bool = False
    weights: str = ""
    """A digest of the target's weights and tokenizer, which is the same on any host."""
    max_model_len: int = 0


class EngineStats(Message):
    """The answer of `STATS_ROUTE`. Counts run from the engine's start."""

    vllm_version: str
    counters: Counters
    progress: int
    """Rises for as long as the engine does work."""
    unfinished_requests: int
    dead: bool
    length: LengthState
    sleeping: bool = False
    """Or paused: either way, its requests wait on purpose."""
    responses_version: int = 0
    background_responses: int = 0
    tenants: dict[str, Usage] = {}
    adapters: dict[str, str] = {}
    """A digest of each one's weights."""
    patches: dict[str, PatchState] = {}
    warnings: tuple[str, ...] = ()
