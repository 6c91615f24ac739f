"""Keeps an eager CPU engine from compiling anything.

`enforce_eager` covers the model only. vLLM's helpers under `torch.compile`, such as the one that
ranks logprobs, would build C++ on first use, in the loop that every request waits for.
"""

import os
from types import ModuleType
from typing import Any

# Not TORCH_COMPILE_DISABLE, under which a helper with `fullgraph=True` raises.
SWITCH = "TORCHDYNAMO_DISABLE"
MODULE = "vllm.v1.sample.ops.logprobs"
_ROWS = 16


def rank_in_blocks(module: ModuleType) -> None:
    """Uncompiled, ranking takes 9 bytes for each logit, and gets a whole prompt's at once."""
    count: Any = getattr(module, "batched_count_greater_than", None)
    if not count or os.environ.get(SWITCH) != "1":
        return
    import torch

    def count_in_blocks(x: Any, values: Any) -> Any:
        return torch.cat(list(map(count, x.split(_ROWS), values.split(_ROWS))))

    vars(module)["batched_count_greater_than"] = count_in_blocks
