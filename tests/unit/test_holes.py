"""When a cached prompt with holes is computed again, on a stand-in for vLLM's prefix cache."""

from types import SimpleNamespace as Bag

import pytest

from draftgate.engine.length.holes import Holes

BLOCK = 16


class Cache:
    """Holds one prompt: ten blocks with no holes, two with, and `after` more computed on top."""

    def __init__(self, after, in_use, free):
        self.chain, self.evicted = [], set()
        self.block_pool = Bag(get_new_blocks=self._allocate, get_num_free_blocks=lambda: free)
        self.coordinator, self._in_use = Bag(single_type_managers=[]), in_use
        scheduler = Bag(kv_cache_manager=self, requests={})
        self.holes = Holes(scheduler, lambda: True, lambda hook, *args: hook(*args))
        for count, skipped in [(10, False), (2, True), (after, False)]:
            self.block_pool.get_new_blocks(count)
            self.step({"earlier": 1}, skipped)

    def step(self, sizes, skipped=False):
        output = Bag(num_scheduled_tokens=sizes, finished_req_ids=())
        output.total_num_scheduled_tokens = sum(sizes.values())
        return self.holes.scheduled(output, skipped)

    def _allocate(self, count):
        ids = range(len(self.chain), len(self.chain) + count)
        self.chain += [Bag(block_id=id_, is_null=False, ref_cnt=self._in_use) for id_ in ids]
        return self.chain[-count:]

    def evict_blocks(self, ids):
        self.evicted |= ids

    def get_computed_blocks(self, request):
        hit = self.chain[: min(self.evicted, default=None)]
        return Bag(blocks=[hit]), len(hit) * BLOCK, 0


@pytest.mark.parametrize(
    ("in_use", "free", "mended"), [(1, 200, True), (1, 199, False), (0, 0, True)]
)
def test_a_second_copy_may_take_half_the_free_blocks_counting_all_that_follows_a_hole(
    in_use, free, mended
):
    cache = Cache(after=98, in_use=in_use, free=free)
    _, tokens, _ = cache.get_computed_blocks(Bag(request_id="new"))
    assert tokens == (10 if mended else 110) * BLOCK
    assert ("new" in cache.holes.requests, cache.holes.lacks_kv_room) == (not mended, not mended)
    assert cache.evicted == (set(range(10, 110)) if mended else set())


def test_the_tokens_computed_again_are_counted_across_the_chunks_of_a_prompt():
    cache = Cache(after=8, in_use=0, free=0)
    cache.get_computed_blocks(Bag(request_id="new"))
    shares = [cache.step({"new": 100, "other": 100}) for _ in range(3)]
    assert shares == [100 / 200, 60 / 200, 0]
