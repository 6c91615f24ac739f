"""What must happen in each of an engine's processes before vLLM is imported."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from draftgate import installed
from draftgate.engine import (
    graphs,
    interpreter,
    named_logprobs,
    runner,
    sampling,
    stop_metrics,
    suffix,
    uncompiled,
)
from draftgate.messages.suffix import SELECTIVE


def install() -> None:
    installed.hide_mismatched_add_ons()
    if interpreter_requested() and installed.is_cpu_build():
        interpreter.enable()
    sys.meta_path.insert(0, _AfterImport(sampling.MODULE, sampling.cure))
    sys.meta_path.insert(0, _AfterImport(graphs.MODULE, graphs.wrap))
    sys.meta_path.insert(0, _AfterImport(uncompiled.MODULE, uncompiled.rank_in_blocks))
    sys.meta_path.insert(0, _AfterImport(stop_metrics.MODULE, stop_metrics.send_early))
    for module, patch in named_logprobs.PATCHES.items():
        sys.meta_path.insert(0, _AfterImport(module, patch))
    for module in runner.MODULES:
        sys.meta_path.insert(0, _AfterImport(module, runner.patch))
    for module, patch in suffix.PATCHES.items() if os.environ.get(SELECTIVE) else ():
        sys.meta_path.insert(0, _AfterImport(module, patch))


def interpreter_requested() -> bool:
    return os.environ.get("DRAFTGATE_TRITON_INTERPRETER", "").lower() in ("1", "true", "yes")


class _AfterImport:
    """A finder that calls `then` on one module as soon as it has been executed."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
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
