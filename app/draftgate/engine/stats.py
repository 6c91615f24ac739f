"""An engine's counts, added up from vLLM's statistics of each step."""

import dataclasses
import logging
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

from draftgate.engine.length import readings
from draftgate.engine.tenants.usage import TokenCounts
from draftgate.speculation.counters import Counters

log = logging.getLogger(__name__)


class EngineCounters:
    """Totals over all of an engine's data-parallel ranks."""

    def __init__(self) -> None:
        self.tenants = TokenCounts()
        self._progress = 0
        self._moved: set[int] = set()
        self._totals = self._settled = Counters()
        self._scheduler = Counters()
        self._cache_usage: dict[int, float] = {}

    def logger(self, vllm_config: Any, engine_index: int = 0) -> StatLoggerBase:
        """The factory to pass as one of `stat_loggers`."""
        return _Logger(self, engine_index)

    def moved(self, rank: int) -> None:
        self._moved.add(rank)

    def progress(self, busy: set[int]) -> int:
        """Rises once each rank that holds requests has done work, so that none hides another."""
        if self._moved and busy <= self._moved:
            self._progress += 1
            self._moved.clear()
        return self._progress

    def add_step(self, rank: int, scheduler: Any, iteration: Any) -> None:
        if (generated := readings.generated(iteration)).output_tokens:
            self.moved(rank)
            self._totals += generated
        elif getattr(iteration, "finished_requests", None):
            self.moved(rank)  # An embedding or a score is no token.
        # A chunk of a long prefill gives no token, but it fills the cache.
        usage = readings.cache_usage(scheduler)
        if usage is not None and usage != self._cache_usage.get(rank):
            self._cache_usage[rank] = usage
            self.moved(rank)
        if drafted := readings.drafted(scheduler):
            self._totals += drafted

    def settle(self, length: int, scheduler: Counters | None) -> None:
        """Adds the draft tokens allowed since the last call, and the drafts by source.

        Where our scheduler does not count them, each step had `length`, and all are the drafter's.
        """
        if scheduler is None:
            new = self._totals - self._settled
            rise = Counters(
                allowed_draft_tokens=length * new.decode_steps,
                source_drafts=(new.drafts,),
                source_draft_tokens=(new.draft_tokens,),
                source_accepted_tokens=(new.accepted_tokens,),
            )
        else:
            rise, self._scheduler = scheduler - self._scheduler, scheduler
        self._totals = self._settled = self._totals + rise

    def settled(self) -> Counters:
        """The counts, with the decode steps as of the last `settle`, so that their ratios hold."""
        steps, tokens = self._settled.decode_steps, self._settled.decode_tokens
        return dataclasses.replace(self._totals, decode_steps=steps, decode_tokens=tokens)


class _Logger(StatLoggerBase):  # type: ignore[misc]
    def __init__(self, counters: EngineCounters, rank: int) -> None:
        self._counters, self._rank = counters, rank
        self._complained = False

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        try:
            self._counters.add_step(self._rank, scheduler_stats, iteration_stats)
        except Exception:
            # An exception here would fail every request, and a frozen count would look a stall.
            self._counters.moved(self._rank)
            if not self._complained:
                self._complained = True
                log.exception("cannot read this vLLM's statistics: draftgate_* will be incomplete")

    def log_engine_initialized(self) -> None:
        pass
