"""Runs in each worker: skips or times the drafter, as the scheduler orders with every step.

It leans on parts of vLLM's two model runners that are no public interface. Where one is missing it
sends no `Receipt`, and the scheduler then leaves the drafter running.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

from draftgate.engine import runner_v1
from draftgate.engine.stopwatch import Stopwatch
from draftgate.messages.orders import ORDER, Order, Receipt, SignedIds

MODULES = ("vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.model_runner")

logger = logging.getLogger("vllm.draftgate")


def patch(module: ModuleType) -> None:
    kind: Any = getattr(module, "GPUModelRunner", None)
    if not (hasattr(kind, "execute_model") and hasattr(kind, "sample_tokens")):
        return
    execute, sample = kind.execute_model, kind.sample_tokens

    @functools.wraps(execute)
    def execute_model(runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        # There is none with a fixed length, nor in vLLM's dummy runs.
        order = getattr(scheduler_output, ORDER, None)
        if order and not hasattr(runner, "draftgate_switch"):
            runner.draftgate_switch = _fit_switch(runner)
        if switch := getattr(runner, "draftgate_switch", None):
            switch.order = order or "run"
            switch.tokens = scheduler_output.total_num_scheduled_tokens
            switch.verifies = bool(scheduler_output.scheduled_spec_decode_tokens)
        return execute(runner, scheduler_output, *args, **kwargs)

    @functools.wraps(sample)
    def sample_tokens(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if not (switch := getattr(runner, "draftgate_switch", None)):
            return sample(runner, *args, **kwargs)
        plain = switch.order == "skip" and not switch.verifies
        with _without_speculator(runner) if plain else nullcontext():
            output = sample(runner, *args, **kwargs)
        switch.sign(output)
        return output

    kind.execute_model, kind.sample_tokens = execute_model, sample_tokens


class Switch:
    """Stands in for a runner's call of its drafter."""

    def __init__(
        self, propose: Callable[..., Any], nothing: Callable[..., Any], drafter: Any, device: Any
    ) -> None:
        self.order: Order = "run"
        self.tokens, self.verifies = 0, False
        self._propose, self._nothing = propose, nothing
        self._cached, self._stopwatch = _keeps_cache(drafter), Stopwatch(device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.order == "skip":
            return self._nothing(*args, **kwargs)
        if self.order == "time":
            with self._stopwatch.lap(self.tokens):
                return self._propose(*args, **kwargs)
        return self._propose(*args, **kwargs)

    def sign(self, output: Any) -> None:
        for holder in ("model_runner_output", "_model_runner_output"):
            output = getattr(output, holder, output)
        if getattr(output, "req_ids", None):
            output.req_ids = SignedIds(output.req_ids)
            output.req_ids.receipt = Receipt(self._cached, self._stopwatch.latest())


@contextmanager
def _without_speculator(runner: Any) -> Iterator[None]:
    """V2 then takes its path for no drafter, and prepares no inputs for one."""
    if speculator := getattr(runner, "speculator", None):
        runner.speculator = None
    try:
        yield
    finally:
        if speculator:
            runner.speculator = speculator


def _fit_switch(runner: Any) -> Switch | None:
    try:
        return _fit_v2(runner) if hasattr(runner, "speculator") else _fit_v1(runner)
    except Exception:
        logger.exception("The drafter cannot be skipped")
        return None


def _fit_v2(runner: Any) -> Switch | None:
    if (speculator := runner.speculator) is None:  # An earlier stage of a pipeline.
        return None
    if runner.speculative_config.method == "extract_hidden_states":  # It has other work.
        return None
    _require(speculator.propose, 0, "input_batch")
    drafts = runner.req_states.draft_tokens

    def nothing(input_batch: Any, *_: Any, **__: Any) -> Any:
        return drafts.new_full((input_batch.num_reqs, drafts.shape[1]), -1)

    switch = speculator.propose = Switch(speculator.propose, nothing, speculator, runner.device)
    return switch


def _fit_v1(runner: Any) -> Switch | None:
    drafter, config = getattr(runner, "drafter", None), runner.speculative_config
    # The others follow every token in state of their own, which cannot be mended.
    known = config.use_eagle() or config.uses_draft_model() or config.method in ("ngram", "medusa")
    if drafter is None or not known:
        return None
    propose = runner.propose_draft_token_ids
    _require(propose, 1, "sampled_token_ids")
    switch = Switch(propose, runner_v1.no_drafts(runner), drafter, runner.device)
    runner_v1.sample_plainly(runner, lambda: switch.order == "skip")
    runner.propose_draft_token_ids = switch
    return switch


def _require(function: Callable[..., Any], position: int, name: str) -> None:
    if (found := list(inspect.signature(function).parameters)[position]) != name:
        raise TypeError(f"{function.__qualname__} takes `{found}` where `{name}` was expected")


def _keeps_cache(drafter: Any) -> bool:
    """Gemma 4's assistant has attention layers, but they read the target's cache."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    model = getattr(drafter, "model", None)
    return model is not None and any(
        isinstance(layer, AttentionLayerBase)
        and not getattr(layer, "kv_sharing_target_layer_name", None)
        for layer in model.modules()
    )
