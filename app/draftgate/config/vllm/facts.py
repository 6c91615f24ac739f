"""What each supported vLLM takes. `make facts` generates the files from vLLM itself."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from draftgate.config.vllm import versions
from draftgate.host.installed import minor_version, release, search_path, vllm_version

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
    routes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TargetVllm:
    """The facts that a config is judged by."""

    facts: Facts
    installed: str | None
    own_path: str = ""
    """The engine's PYTHONPATH."""

    @property
    def is_certain(self) -> bool:
        """Any other release, or a development build, may have what these facts lack."""
        final = re.escape(minor_version(self.facts.version)) + r"\.\d+(\.post\d+)?(\+.*)?"
        return self.installed is None or bool(re.fullmatch(final, self.installed))

    @property
    def is_complete(self) -> bool:
        """A plugin may add options, methods and architectures."""
        return self.is_certain and not (self.installed and _has_plugins(self.own_path))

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
    version = vllm_version(own_path := env.get("PYTHONPATH", ""))
    taken_for = versions.nearest(version) if version else versions.NEWEST
    facts = next(facts for facts in known() if facts.version == taken_for.release)
    return TargetVllm(facts, version or None, own_path)


@functools.lru_cache(maxsize=64)
def _has_plugins(own_path: str) -> bool:
    from importlib import metadata

    groups = ("vllm.platform_plugins", "vllm.general_plugins")
    packages = metadata.distributions(path=search_path(own_path))
    points = (point for each in packages for point in each.entry_points if point.group in groups)
    return any(not point.module.startswith("vllm.") for point in points)
