"""Adding up vLLM's per-step statistics."""

import dataclasses
import logging
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

from draftgate.engine import compat
from draftgate.speculation.counters import Counters

log = logging.getLogger(__name__)


class Tally:
    """Totals over all of an engine's data-parallel ranks."""

    def __init__(self) -> None:
        self.progress = 0
        self._totals = dict.fromkeys(
            (field.name for field in dataclasses.fields(Counters) if field.type is int), 0
        )
        self._drafted_at: list[int] = []
        self._accepted_at: list[int] = []
        self._cache_usage: dict[int, float] = {}

    def logger(self, vllm_config: Any, engine_index: int = 0) -> StatLoggerBase:
        """The factory to pass as one of `stat_loggers`."""
        return _Logger(self, engine_index)

    def counters(self) -> Counters:
        return Counters(
            **self._totals,
            position_draft_tokens=tuple(self._drafted_at),
            position_accepted_tokens=tuple(self._accepted_at),
        )

    def add_step(self, rank: int, scheduler: Any, iteration: Any) -> None:
        totals = self._totals
        if iteration is not None and (tokens := iteration.num_generation_tokens):
            self.progress += 1
            totals["output_tokens"] += tokens
            totals["decode_steps"] += len(iteration.inter_token_latencies_iter)
            totals["decode_tokens"] += max(0, tokens - len(iteration.time_to_first_tokens_iter))
        if scheduler is None:
            return
        # A chunk of a long prefill gives no token, but it fills the cache.
        if self._cache_usage.get(rank) != scheduler.kv_cache_usage:
            self._cache_usage[rank] = scheduler.kv_cache_usage
            self.progress += 1
        if (drafting := scheduler.spec_decoding_stats) is not None:
            verified, verified_at = compat.verified_counts(drafting)
            totals["drafts"] += drafting.num_drafts
            totals["draft_tokens"] += verified
            totals["accepted_tokens"] += drafting.num_accepted_tokens
            _add_to(self._drafted_at, verified_at)
            _add_to(self._accepted_at, drafting.num_accepted_tokens_per_pos)


def _add_to(totals: list[int], counts: list[int]) -> None:
    totals.extend([0] * (len(counts) - len(totals)))
    for position, count in enumerate(counts):
        totals[position] += count


class _Logger(StatLoggerBase):  # type: ignore[misc]
    def __init__(self, tally: Tally, rank: int) -> None:
        self._tally, self._rank = tally, rank
        self._complained = False

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        try:
            self._tally.add_step(self._rank, scheduler_stats, iteration_stats)
        except Exception:
            # An exception here would fail every request, and a frozen count would look a stall.
            self._tally.progress += 1
            if not self._complained:
                self._complained = True
                log.exception("cannot read this vLLM's statistics: draftgate_* will be incomplete")

    def log_engine_initialized(self) -> None:
        pass
