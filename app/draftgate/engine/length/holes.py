"""Which requests and cached blocks the drafter has missed tokens of, and how they are mended."""

from collections.abc import Callable, Iterable
from itertools import dropwhile
from typing import Any


class Holes:
    """Watches a scheduler's KV cache. `guard` runs our part of a hook, and survives its faults."""

    def __init__(
        self, scheduler: Any, may_mend: Callable[[], bool], guard: Callable[..., Any]
    ) -> None:
        self.requests: set[str] = set()
        self.lacks_kv_room = False
        """Whether the last prompt that was due for mending had no room."""
        self._scheduler, self._may_mend = scheduler, may_mend
        manager = scheduler.kv_cache_manager
        self._pool, self._groups = manager.block_pool, manager.coordinator.single_type_managers
        self._evict = manager.evict_blocks
        self._blocks: set[int] = set()
        self._fresh: set[int] = set()
        self._redo: dict[str, int] = {}
        self._skipping = False
        allocate, look_up = self._pool.get_new_blocks, manager.get_computed_blocks

        def get_new_blocks(*args: Any, **kwargs: Any) -> Any:
            blocks = allocate(*args, **kwargs)
            guard(self._allocated, blocks)
            return blocks

        def get_computed_blocks(request: Any, *args: Any, **kwargs: Any) -> Any:
            hit = first = look_up(request, *args, **kwargs)
            # Other copies of a block may have holes too.
            while guard(self._reject, request, hit, hit is not first):
                hit = look_up(request, *args, **kwargs)
                self._redo[request.request_id] = first[1] - hit[1]
            return hit

        self._pool.get_new_blocks, manager.get_computed_blocks = get_new_blocks, get_computed_blocks

    def scheduled(self, output: Any, skipped: bool) -> float:
        """Returns the share of the step's tokens that are computed again to mend a prompt."""
        for request_id in output.finished_req_ids:
            self.requests.discard(request_id)
            self._redo.pop(request_id, None)
        if not (sizes := output.num_scheduled_tokens):
            return 0.0
        if skipped:
            if not self._skipping:
                self._mark_open_blocks(sizes)
            self.requests.update(sizes)
            self._blocks |= self._fresh
        self._skipping = skipped
        self._fresh.clear()
        redone = 0
        for request_id in self._redo.keys() & sizes.keys() if self._redo else ():
            left = self._redo.pop(request_id)
            redone += min(left, sizes[request_id])
            if left > sizes[request_id]:
                self._redo[request_id] = left - sizes[request_id]
        return float(redone / output.total_num_scheduled_tokens)

    def mark_all(self) -> None:
        """The head has other weights now, to which all that it has cached is foreign."""
        self.requests.update(self._scheduler.requests)
        self._blocks = set(range(self._pool.num_gpu_blocks))

    def _mark_open_blocks(self, sizes: dict[str, int]) -> None:
        """Those that requests have yet to fill. The blocks before them stay whole."""
        for request in self._scheduler.requests.values():
            self.requests.add(request.request_id)
            written = request.num_computed_tokens - sizes.get(request.request_id, 0)
            for group in self._groups:
                blocks = group.req_to_blocks.get(request.request_id, ())
                self._blocks.update(_ids(blocks[written // group.block_size :]))

    def _allocated(self, blocks: Iterable[Any]) -> None:
        fresh = _ids(blocks)
        self._blocks -= fresh
        self._fresh |= fresh

    def _reject(self, request: Any, hit: Any, begun: bool) -> bool:
        """Whether a prefix-cache hit had holes and was evicted, so that the request computes it.

        Its new copy then serves the requests that follow. Those that use the old one keep it.
        """
        groups = hit[0].blocks if self._blocks else ()
        # What follows a hole is lost with it, and was computed on top of it.
        holed = [b for group in groups for b in dropwhile(self._is_whole, group)]
        if holed and (begun or (not self._redo and self._may_mend())):
            # A second copy must leave running requests room to grow, or vLLM would preempt one.
            in_use = _ids(block for block in holed if block.ref_cnt)
            self.lacks_kv_room = 2 * len(in_use) > self._pool.get_num_free_blocks()
            if not self.lacks_kv_room:
                self._evict(_ids(holed))
                self._blocks -= _ids(holed)
                return True
        (self.requests.add if holed else self.requests.discard)(request.request_id)
        return False

    def _is_whole(self, block: Any) -> bool:
        return block.block_id not in self._blocks


def _ids(blocks: Iterable[Any]) -> set[int]:
    return {block.block_id for block in blocks if not block.is_null}
