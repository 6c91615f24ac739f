"""Run under a vLLM: applies the patch table, and prints what of the contract is missing."""

import ast
import contextlib
import functools
import importlib
import inspect
import json
import pkgutil
import textwrap
from types import SimpleNamespace
from unittest import mock

import draftgate.engine
from draftgate.engine.patches import hooks, table
from draftgate.host import installed
from tests.real.contract import ROWS


@functools.cache
def names_of(owner):
    """A class's include its fields, and what its methods set on `self`."""
    module, _, kind = owner.partition(":")
    found = importlib.import_module(f"vllm.{module}")
    found = getattr(found, kind) if kind else found
    names = set(dir(found))
    for base in getattr(found, "__mro__", ()):
        names |= set(getattr(base, "__annotations__", ()))
        if base.__module__.startswith("vllm"):
            tree = ast.parse(textwrap.dedent(inspect.getsource(base)))
            stored = (n for n in ast.walk(tree) if isinstance(getattr(n, "ctx", None), ast.Store))
            names |= {n.attr for n in stored if getattr(getattr(n, "value", 0), "id", 0) == "self"}
    return names


def missing(rows):
    for owner, names, versions in rows:
        if installed.minor_version(installed.vllm_version()) in versions:
            try:
                yield from (f"{owner}.{n}" for n in names.split() if n not in names_of(owner))
            except (ImportError, AttributeError):
                yield owner


def effort_of_a_response():
    from draftgate.engine.as_chat import as_chat

    body = {"model": "m", "input": "Hi", "reasoning": {"effort": "low"}}
    return as_chat("/v1/responses", body), as_chat("/v1/responses", {"input": 7})


def report_reaches_a_wrapped_output():
    """vLLM wraps a step's output where it takes checksums of the KV cache."""
    from vllm.v1.worker.gpu import async_utils

    from draftgate.engine.patches.drafter_switch import Switch

    inner = SimpleNamespace(req_ids=["a"])
    output = SimpleNamespace(model_runner_output=inner)
    if wrapper := getattr(async_utils, "AsyncKVChecksumOutput", None):
        output = wrapper(output, None)
    Switch(print, print, None, SimpleNamespace(type="cpu")).attach_report(output)
    return hasattr(inner.req_ids, "report")


def late_interaction_reaches_the_engine():
    """What the engine's pooler is told of a flag that vLLM's parser gives only to the app."""
    from draftgate.engine import options, server

    args = options.parse_options(".", {"enable_flash_late_interaction": False})
    stop = {"autospec": True, "side_effect": InterruptedError}
    with (
        mock.patch.object(server.AsyncEngineArgs, "create_engine_config", **stop) as create,
        contextlib.suppress(InterruptedError),
    ):
        server._start_engine(args, None, None, False)
    return create.call_args.args[0].pooler_config.enable_flash_late_interaction


def progress_beside_a_hung_rank():
    from draftgate.engine.stats import EngineCounters

    counters, seen = EngineCounters(), []
    for moving, busy in [((0, 1), {0, 1}), ((0,), {0, 1}), ((0,), {0, 1}), ((0,), {0})]:
        for rank in moving:
            counters.moved(rank)
        seen.append(counters.progress(busy))
    return seen


def refusal_on_a_cpu_that_needs_no_triton():
    from draftgate.engine import vllm_api

    platform = SimpleNamespace(is_cpu=lambda: True, uses_standalone_cpu_model_runner=lambda: True)
    with mock.patch.multiple(vllm_api, current_platform=platform, HAS_TRITON=False):
        return vllm_api.require_method("")


if __name__ == "__main__":
    hooks.install()
    for module in pkgutil.walk_packages(draftgate.engine.__path__, "draftgate.engine."):
        importlib.import_module(module.name)
    for patch in table.PATCHES:
        with contextlib.suppress(ImportError):
            importlib.import_module(patch.module)
    states, warnings = hooks.report()
    made_up = [("v1.request:Request", "no_such_name", table.NAMES), ("moved", "x", table.NAMES)]
    found = {
        "version": installed.vllm_version(),
        "states": states,
        "warnings": warnings,
        "present": [patch.name for patch in table.PATCHES if hooks.exists(patch.module)],
        "missing": list(missing(ROWS)),
        "made up": list(missing(made_up)),
        "responses": effort_of_a_response(),
        "late interaction": late_interaction_reaches_the_engine(),
        "progress": progress_beside_a_hung_rank(),
        "arm": refusal_on_a_cpu_that_needs_no_triton(),
        "wrapped": report_reaches_a_wrapped_output(),
    }
    print(json.dumps(found))
