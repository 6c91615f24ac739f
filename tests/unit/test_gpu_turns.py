import asyncio

import pytest

from draftgate.drafters.devices import occupied_gpus
from draftgate.supervisor.engine.gpus import StartQueue


@pytest.mark.parametrize(
    ("options", "env", "gpus"),
    [
        ({}, {}, {0}),
        ({"tensor_parallel_size": 2}, {}, {0, 1}),
        ({"device_ids": [2, 5]}, {}, {2, 5}),
        ({"device_ids": "2,5"}, {}, {2, 5}),
        ({}, {"HIP_VISIBLE_DEVICES": "3,4"}, {3}),
        ({}, {"ROCR_VISIBLE_DEVICES": "GPU-ab"}, {"GPU-ab"}),
        ({"device_ids": [1]}, {"CUDA_VISIBLE_DEVICES": "3,4"}, {4}),
        ({"device_ids": [1]}, {"HIP_VISIBLE_DEVICES": "2,0", "ROCR_VISIBLE_DEVICES": "5,6,7"}, {5}),
    ],
)
def test_each_setting_counts_within_the_next(options, env, gpus):
    assert occupied_gpus(options, env) == gpus


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [
        ({0, 1}, {1}, True),
        ({0}, {1}, False),
        (set(), set(), False),
        ({"GPU-ab"}, {"GPU-abcd"}, True),
        ({"GPU-ab"}, {"GPU-cd"}, False),
        ({"GPU-ab"}, {3}, True),
    ],
)
def test_a_start_waits_only_for_one_that_may_share_its_gpu(first, second, waits):
    async def start(turns):
        async with turns.take(second):
            pass

    async def both():
        async with (turns := StartQueue()).take(first):
            later = asyncio.create_task(start(turns))
            await asyncio.sleep(0)
            assert later.done() != waits
        await later

    asyncio.run(both())
