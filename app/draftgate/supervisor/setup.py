"""All that an engine is started with, and so all that a failed change must put back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from draftgate.config.nodes import nodes_in
from draftgate.drafters.plan import Plan
from draftgate.drafters.resolved import ResolvedModel, resolve_entry
from draftgate.host.files import stamp_of
from draftgate.speculation.setting import Length, offered
from draftgate.supervisor.engine import inputs
from draftgate.supervisor.kept.copies import LocalFile

Gpus = tuple[int, ...] | None
"""None leaves them to vLLM."""
_SPEED_OPTIONS = (
    *("attention_backend", "attention_config", "async_scheduling", "block_size"),
    *("compilation_config", "enable_chunked_prefill", "enable_prefix_caching", "enforce_eager"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_batched_tokens", "max_num_seqs"),
)
"""Engine options that often come with a drafter, and leave an answer as it is."""


@dataclass(frozen=True)
class Choice:
    """The drafter."""

    drafter: str
    plan: Plan

    @property
    def method(self) -> str:
        return self.plan.speculation.method if self.plan.speculation else "none"

    @property
    def length(self) -> Length | None:
        return self.plan.speculation.length if self.plan.speculation else None

    def with_length(self, length: Length) -> "Choice":
        if not (speculation := self.plan.speculation):
            return self
        changed = speculation.model_copy(update={"length": length})
        return Choice(self.drafter, replace(self.plan, speculation=changed))

    def with_length_of(self, other: "Choice") -> "Choice":
        """If that is the same drafter, and this one can run at its length."""
        speculation, length = self.plan.speculation, other.length
        if speculation and length is not None and other.drafter == self.drafter:
            return self.with_length(length) if length in offered(speculation.candidates) else self
        return self


@dataclass(frozen=True)
class Setup:
    resolved: ResolvedModel
    choice: Choice
    selected: str
    """The operator's drafter, which `choice` departs from after a fallback."""
    devices: Gpus
    files: Mapping[str, LocalFile] | None = None
    """By path, as an engine has loaded them. None takes them as they are at the next start."""

    @classmethod
    def of(cls, resolved: ResolvedModel, devices: Gpus, drafter: str | None = None) -> "Setup":
        drafter = drafter or resolved.model.drafter
        return cls(resolved, Choice(drafter, resolved.plans[drafter]), drafter, devices)

    @property
    def options(self) -> dict[str, Any]:
        options = dict(self.choice.plan.engine)
        if self.devices:
            options["device_ids"] = list(self.devices)
        return options | nodes.engine_options if (nodes := nodes_in(options)) else options

    @property
    def spans_hosts(self) -> bool:
        return bool(nodes_in(self.choice.plan.engine)) or "ray" in map(str, self.options.values())

    def room_for_copies(self, limit: int) -> int:
        """Beside those of its own files. A copy here would be of no use to other hosts."""
        taken = sum(file.copy.size for file in (self.files or {}).values() if file.copy)
        return 0 if self.spans_hosts else limit - taken

    @property
    def adapters(self) -> dict[str, object]:
        """For each configured adapter, a value that changes when it does."""
        files, paths = self.files or {}, self.resolved.model.adapter_paths
        return {name: (path, path in files and files[path].stamp) for name, path in paths.items()}


def answers_alike(running: Setup, wanted: Setup) -> bool:
    """Whether an engine with `wanted` could continue the streams of `running`. It blocks."""

    def shaping(setup: Setup) -> object:
        options, model = setup.choice.plan.engine, setup.resolved.model
        kept = {key: value for key, value in options.items() if key not in _SPEED_OPTIONS}
        return setup.resolved.name, model.model, model.env, kept

    files, model = running.files or {}, running.resolved.model
    paths = inputs.paths(model, replace(running.choice.plan, speculation=None))
    afresh = wanted.files is None  # Or else the next engine gets the files that this one has.
    return shaping(running) == shaping(wanted) and not (
        afresh and any(path in files and files[path].stamp != stamp_of(path) for path in paths)
    )


def relearned(setup: Setup) -> Setup | None:
    """Where the hub did not answer the check, vLLM has since fetched the files. None if no news."""
    old, choice = setup.resolved, setup.choice
    findings = (*old.target_findings, *choice.plan.findings)
    if setup.spans_hosts or not any(each.cause == "hub" for each in findings):
        return None
    new = resolve_entry(old.name, old.model)
    drafter = new.model.drafter if choice.drafter == old.model.drafter else choice.drafter
    better = Setup.of(new, setup.devices, drafter)
    if choice.length != Choice(drafter, old.plans[choice.drafter]).length:  # An operator's.
        better = replace(better, choice=better.choice.with_length_of(choice))
    same = better.choice.plan.speculation == choice.plan.speculation
    if better.choice.plan.errors or (same and new.model.model == old.model.model):
        return None
    return better if setup.selected == choice.drafter else replace(better, selected=setup.selected)
