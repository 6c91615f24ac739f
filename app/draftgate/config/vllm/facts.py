"""What each supported vLLM takes. `make facts` generates the files from vLLM itself."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from draftgate.config.vllm import plugins, versions
from draftgate.config.vllm.plugins import Addition, Plugin
from draftgate.host.installed import minor_version, release, vllm_version

FOLDER = Path(__file__).parent


class Value(msgspec.Struct, frozen=True):
    """What an option or a speculative key takes."""

    values: str = "1"
    """How many words: argparse's `nargs`, or `append`."""
    type: str | None = None
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    short: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    negations: tuple[str, ...] = ()


Trait = Literal[
    "has_sink",
    "has_sliding_window",
    "use_mm_prefix",
    "use_non_causal",
    "use_kv_connector",
    "use_dcp",
    "use_adaptive_verification",
]
"""What an attention layer may ask of its backend, in vLLM's words."""


class Backend(msgspec.Struct, frozen=True):
    """What one of ROCm's attention backends takes."""

    mla: bool
    head_sizes: tuple[int, ...]
    or_larger: bool
    dtypes: tuple[str, ...]
    kv_cache_dtypes: tuple[str, ...]
    traits: frozenset[Trait]
    gpus: tuple[str, ...]
    """Empty for any."""
    opt_in: bool
    """Whether vLLM considers it only by name, or under VLLM_ROCM_USE_AITER."""


class Facts(msgspec.Struct, frozen=True):
    version: str
    options: dict[str, Value]
    methods: frozenset[str]
    keys: dict[str, Value]
    refusals: dict[str, dict[str, str]]
    """By `key` or `key=choice`, then by the method that it was tried with: vLLM's words."""
    drafters: dict[str, frozenset[str]]
    """The architectures that each method loads."""
    speculators: dict[str, tuple[str, ...]]
    """That format's algorithms, each with the layer types that it is limited to."""
    carriers: dict[str, frozenset[str]]
    """By method, the model types and architectures whose own weights hold the drafter."""
    models: frozenset[str]
    without_states: frozenset[str]
    """The targets that give no hidden states to a head."""
    rust_only: dict[str, tuple[str, ...]] = {}
    """The targets whose media only the Rust front end reads, each with its kinds of media."""
    media_prefix_types: frozenset[str] = frozenset()
    """The model types that attend both ways within an image."""
    rocm_backends: dict[str, Backend] = {}
    """In vLLM's order of choice."""
    routes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TargetVllm:
    """The facts that a config is judged by."""

    facts: Facts
    installed: str | None
    plugins: tuple[Plugin, ...] = ()

    @property
    def is_certain(self) -> bool:
        """Any other release, or a development build, may have what these facts lack."""
        final = re.escape(minor_version(self.facts.version)) + r"\.\d+(\.post\d+)?(\+.*)?"
        return self.installed is None or bool(re.fullmatch(final, self.installed))

    def doubt(self, addition: Addition | None) -> str | None:
        """Why the engine may take what these facts do not. None where they have the last word."""
        if not self.is_certain:
            return "the installed vLLM, which may know more"
        if addition == "method" and self.facts.keys["method"].choices:
            return None  # It has no registry of methods.
        names = dict.fromkeys(each.name for each in self.plugins if addition in each.additions)
        return f"vLLM, since a plugin may add it ({', '.join(names)})" if names else None

    @property
    def name(self) -> str:
        return f"vLLM {minor_version(self.facts.version)}"

    def __str__(self) -> str:
        if self.installed is None:
            return f"{self.name}, the newest supported, since none is installed"
        if self.is_certain:
            return f"vLLM {self.installed}, as installed"
        return f"{self.name}, the nearest known to the installed {self.installed}"


@functools.cache
def known() -> tuple[Facts, ...]:
    """The oldest first."""
    found = (msgspec.json.decode(file.read_bytes(), type=Facts) for file in FOLDER.glob("*.json"))
    return tuple(sorted(found, key=lambda facts: release(facts.version)))


def target_vllm(env: Mapping[str, str]) -> TargetVllm:
    """For an engine with this environment."""
    version = vllm_version(env.get("PYTHONPATH", ""))
    taken_for = versions.nearest(version) if version else versions.NEWEST
    facts = next(facts for facts in known() if facts.version == taken_for.release)
    return TargetVllm(facts, version or None, plugins.loaded(env) if version else ())
