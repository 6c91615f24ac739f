"""Puts the table into effect in each of an engine's processes, and says what came of it."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from draftgate.config.vllm import versions
from draftgate.engine.patches.apply import Outcome, apply, outcomes
from draftgate.engine.patches.table import PATCHES, Patch
from draftgate.host import installed

if TYPE_CHECKING:
    from draftgate.messages.launch import PatchState


@functools.cache
def install() -> None:
    """Call it before vLLM is imported. A second call does nothing."""
    for patch in PATCHES:
        if patch.at_start and patch.wanted():
            apply(patch.name, patch.at_start)
        if patch.on_import:
            sys.meta_path.insert(0, AfterImport(patch.module, functools.partial(_imported, patch)))


def _imported(patch: Patch, module: ModuleType) -> None:
    # Asked only now: the engine sets some of its variables after `install`.
    if patch.on_import and patch.wanted():
        apply(patch.name, patch.on_import, module)


def report() -> tuple[dict[str, "PatchState"], list[str]]:
    """The state of each patch in this engine, and a warning for each that failed."""
    version, known = versions.nearest(installed.vllm_version()).name, outcomes()
    states: dict[str, PatchState] = {}
    warnings = []
    for patch in PATCHES:
        own = [outcome for outcome in known if outcome.name == patch.name]
        if cause := _failure(patch, own, expected=version in patch.versions):
            states[patch.name] = "failed"
            warnings.append(f"the patch {patch.name} failed: {cause}. Without it, {patch.without}")
        else:
            made = any(outcome.result == "applied" for outcome in own)
            states[patch.name] = "applied" if made else "not needed"
    return states, warnings


def _failure(patch: Patch, own: list[Outcome], *, expected: bool) -> str | None:
    for outcome in own:
        if outcome.result == "error" or (expected and outcome.result == "absent"):
            return outcome.cause
    # A module that has moved is never imported, like one that this engine does not use.
    if expected and patch.on_import and patch.wanted() and not exists(patch.module):
        return f"there is no module {patch.module}"
    return None


@functools.cache
def exists(module: str) -> bool:
    """Without importing it, or the packages above it."""
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top)
    paths = (Path(root, *rest) for root in (spec and spec.submodule_search_locations) or ())
    return any(path.is_dir() or path.with_suffix(".py").is_file() for path in paths)


class AfterImport:
    """A finder that calls `then` on one module as soon as it has been executed."""

    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name, self._then = name, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then(module: ModuleType) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = execute_then  # type: ignore[method-assign]
        return spec
