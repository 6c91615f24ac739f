"""Runs in each worker: skips or times the drafter, and adds copies, as the scheduler asks.

It leans on parts of vLLM's two model runners that are no public interface. Where one is missing it
sends no `WorkerReport`, and the scheduler then leaves the drafter running.
"""

import functools
import inspect
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

from draftgate.engine.length.readings import drafts_full_length
from draftgate.engine.lookup.merging import MergerV1, MergerV2
from draftgate.engine.patches.apply import apply
from draftgate.engine.patches.v032 import plain_steps
from draftgate.messages.steering import (
    ACTION,
    ORDER,
    DrafterAction,
    DrafterTiming,
    IdsWithReport,
    LookupOrder,
    WorkerReport,
)

# These do other work in `propose`: they store states, or reset what the target's next step reads.
_NEVER_SKIPPED = ("extract_hidden_states", "single_forward", "double_forward")


class _Instant:
    """What a `torch.Event` is to a GPU, for a CPU, whose work is done when its call returns."""

    def __init__(self) -> None:
        self._at = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Instant") -> float:
        return (end._at - self._at) * 1000


class Stopwatch:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._timings: deque[tuple[int, int, Any, Any]] = deque(maxlen=8)
        # A device that cannot time must fail here, where that is no fault of the engine.
        start, end = self._mark(), self._mark()
        end.synchronize()
        start.elapsed_time(end)

    @contextmanager
    def timing(self, tokens: int, length: int) -> Iterator[None]:
        start = self._mark()
        yield
        self._timings.append((tokens, length, start, self._mark()))

    def latest(self) -> DrafterTiming | None:
        """The last of the timings that have ended since the call before."""
        timing = None
        while self._timings and self._timings[0][-1].query():
            tokens, length, start, end = self._timings.popleft()
            timing = DrafterTiming(tokens, start.elapsed_time(end) / 1000, length)
        return timing

    def _mark(self) -> Any:
        if self._device.type == "cpu":
            return _Instant()
        import torch

        event = torch.Event(enable_timing=True)
        event.record()
        return event


def patch_v1(module: ModuleType) -> None:
    _wrap(module.GPUModelRunner, functools.partial(apply, "drafter_switch_v1", _fit_v1))


def patch_v2(module: ModuleType) -> None:
    _wrap(module.GPUModelRunner, functools.partial(apply, "drafter_switch", _fit_v2, module))


def _wrap(kind: Any, fit: Callable[[Any], bool]) -> None:
    execute, sample = kind.execute_model, kind.sample_tokens

    @functools.wraps(execute)
    def execute_model(runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        # There is none with a fixed length, nor in vLLM's dummy runs.
        action, order = (getattr(scheduler_output, name, None) for name in (ACTION, ORDER))
        if (action or order) and not hasattr(runner, "draftgate_switch"):
            runner.draftgate_switch = None
            fit(runner)
        if switch := getattr(runner, "draftgate_switch", None):
            switch.action, switch.order = action or "run", order
            switch.tokens = scheduler_output.total_num_scheduled_tokens
            switch.verifies = bool(scheduler_output.scheduled_spec_decode_tokens)
        return execute(runner, scheduler_output, *args, **kwargs)

    @functools.wraps(sample)
    def sample_tokens(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if not (switch := getattr(runner, "draftgate_switch", None)):
            return sample(runner, *args, **kwargs)
        plain = switch.action == "skip" and not (switch.verifies or switch.order)
        with (
            _without_speculator(runner) if plain else nullcontext(),
            switch.merger.reporting() if switch.merger else nullcontext(),
        ):
            output = sample(runner, *args, **kwargs)
        switch.attach_report(output)
        return output

    kind.execute_model, kind.sample_tokens = execute_model, sample_tokens


class Switch:
    """Stands in for a runner's call of its drafter."""

    def __init__(
        self, propose: Callable[..., Any], nothing: Callable[..., Any], drafter: Any, device: Any
    ) -> None:
        self.action: DrafterAction = "run"
        self.order: LookupOrder | None = None
        self.merger: MergerV1 | MergerV2 | None = None
        self.tokens, self.verifies = 0, False
        self._propose, self._nothing = propose, nothing
        self._cached, self._stopwatch = _keeps_cache(drafter), Stopwatch(device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.merger and self.order and self.order.hints is not None:
            return self.merger(self.order, self._draft, *args, **kwargs)
        return self._draft(*args, **kwargs)

    def add_merger(self, kind: Callable[..., "MergerV1 | MergerV2"], *args: Any) -> None:
        self.merger = kind(*args)

    def _draft(self, *args: Any, **kwargs: Any) -> Any:
        if self.action == "skip":
            return self._nothing(*args, **kwargs)
        if self.action == "time" or (self.order and self.order.timed):
            with self._stopwatch.timing(self.tokens, self.order.head if self.order else 0):
                return self._propose(*args, **kwargs)
        return self._propose(*args, **kwargs)

    def attach_report(self, output: Any) -> None:
        # Under KV checksums it is wrapped twice.
        for holder in ("output", "model_runner_output", "_model_runner_output"):
            output = getattr(output, holder, output)
        if getattr(output, "req_ids", None):
            output.req_ids = IdsWithReport(output.req_ids)
            timing, merges = self._stopwatch.latest(), self.merger is not None
            output.req_ids.report = WorkerReport(self._cached, timing, merges)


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


def _fit_v2(module: ModuleType, runner: Any) -> bool:
    if (speculator := runner.speculator) is None:  # An earlier stage of a pipeline.
        return False
    if runner.speculative_config.method in _NEVER_SKIPPED:
        return False
    _require(speculator.propose, 0, "input_batch")
    drafts = runner.req_states.draft_tokens

    def nothing(input_batch: Any, *_: Any, **__: Any) -> Any:
        return drafts.new_full((input_batch.num_reqs, drafts.shape[1]), -1)

    switch = Switch(speculator.propose, nothing, speculator, runner.device)
    apply("lookup", switch.add_merger, MergerV2, runner, module)
    runner.draftgate_switch = speculator.propose = switch
    return True


def _fit_v1(runner: Any) -> bool:
    drafter, config = getattr(runner, "drafter", None), runner.speculative_config
    # The others follow every token in state of their own, which cannot be mended.
    known = config.use_eagle() or config.uses_draft_model() or config.method in ("ngram", "medusa")
    if drafter is None or not known:
        return False
    propose = runner.propose_draft_token_ids
    _require(propose, 1, "sampled_token_ids")
    switch = Switch(propose, plain_steps.no_drafts(runner), drafter, runner.device)
    plain_steps.sample_plainly(runner, lambda: switch.action == "skip")
    if runner.use_async_scheduling:
        _require(propose, 7, "common_attn_metadata")
        apply("lookup", switch.add_merger, MergerV1, runner, drafts_full_length(config))
    runner.draftgate_switch = runner.propose_draft_token_ids = switch
    return True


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
