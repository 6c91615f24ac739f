"""Runs first in every interpreter of an engine, the helpers that vLLM starts included."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_shadowed_sitecustomize() -> None:
    here = Path(__file__).parent
    elsewhere = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_shadowed_sitecustomize()
# Another Python may inherit this path, without having draftgate.
if importlib.util.find_spec("draftgate"):
    from draftgate.engine.patches import hooks

    hooks.install()
