"""Has vLLM capture each candidate length as far as it would that length fixed, and no further.

Given a table of lengths, vLLM merges all their batch sizes and captures each length at all of
them, but only up to its last row in the table. Two wrappers on `VllmConfig` replace both rules.
"""

import argparse
import copy
import functools
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from draftgate.engine.length.graph_sizes import within_budget
from draftgate.engine.patches.apply import apply

VARIABLE = "DRAFTGATE_GRAPHS"
"""Carries the `Capture`. vLLM's config has no place for it that survives being copied."""
_RESOLVE, _QUERY_LENS = "_set_cudagraph_sizes", "get_decode_cudagraph_query_lens"
_SETTINGS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
)
_Resolve = Callable[[Any], None]


class Capture(NamedTuple):
    lengths: list[int]
    default: int
    """The length whose graphs, were it fixed, set the budget."""
    user_settings: bool
    reach: list[int] | None = None
    """Each length's largest batch with a full graph. Known once vLLM has made its config."""

    def publish(self) -> None:
        os.environ[VARIABLE] = json.dumps(self)


def prepare(args: argparse.Namespace, lengths: tuple[int, ...], default: int) -> list[str]:
    """Asks for bounded graphs in this process and those it starts. Returns the operator's notes."""
    from vllm.platforms import current_platform

    if args.enforce_eager or not current_platform.support_static_graph_mode():
        return []
    if reason := _obstacle(args):
        return [
            f"graphs are captured as vLLM sees fit, since {reason}. That takes more memory than "
            "a fixed length, and some lengths may lack a full graph at a full batch. Declare "
            "fewer `candidate_lengths`, or fix the length"
        ]
    places = (args, args.compilation_config)
    own = any(getattr(place, name, None) is not None for place in places for name in _SETTINGS)
    Capture(list(lengths), default, own).publish()
    return []


def wrap(module: ModuleType) -> None:
    """Runs in every process: each resolves the config again, and must get the same sizes."""
    if missing := _missing_hook(module):
        raise AttributeError(f"there is no {missing}")
    kind = module.VllmConfig
    resolve, query_lens = getattr(kind, _RESOLVE), getattr(kind, _QUERY_LENS)

    @functools.wraps(resolve)
    def resolve_bounded(config: Any) -> None:
        capture = _capture_for(config)
        is_due = capture and capture.reach is None
        if is_due and not apply("graph_sizes", _bound, config, capture, resolve):
            del os.environ[VARIABLE]
        resolve(config)

    @functools.wraps(query_lens)
    def every_query_len(config: Any, decode_query_len: int) -> Any:
        capture = _capture_for(config)
        sampled = decode_query_len - config.num_speculative_tokens
        if not capture or capture.reach is None or sampled <= 0:
            return query_lens(config, decode_query_len)
        return {k + sampled: reach for k, reach in zip(capture.lengths, capture.reach, strict=True)}

    setattr(kind, _RESOLVE, resolve_bounded)
    setattr(kind, _QUERY_LENS, every_query_len)


def _obstacle(args: argparse.Namespace) -> str | None:
    import vllm.config.vllm as module

    if missing := _missing_hook(module):
        return f"this version of vLLM has no `{missing}`"
    if not hasattr(getattr(module.VllmConfig, _QUERY_LENS), "__wrapped__"):
        return "draftgate's `sitecustomize` has not run"
    # A worker without the wrappers would refuse the sizes that they led to.
    if args.distributed_executor_backend == "ray":
        return "workers that start elsewhere miss draftgate's settings"
    return None


def _missing_hook(module: ModuleType) -> str | None:
    needed = {
        "VllmConfig": (_RESOLVE, _QUERY_LENS),
        "CompilationConfig": (*_SETTINGS, "max_decode_cudagraph_capture_tokens"),
    }
    for owner, names in needed.items():
        for name in names:
            if not hasattr(getattr(module, owner, None), name):
                return f"{owner}.{name}"
    shapes = "decode_cudagraph_capture_shapes"
    return None if hasattr(module, shapes) else shapes


def _capture_for(config: Any) -> Capture | None:
    drafter = config.speculative_config
    if VARIABLE in os.environ and drafter and drafter.uses_dynamic_speculative_decoding():
        return Capture(*json.loads(os.environ[VARIABLE]))
    return None


def _bound(config: Any, capture: Capture, resolve: _Resolve) -> None:
    """Sets the sizes to capture from what each length would get, and publishes their reach."""
    fixed = {k: _fixed(config, k, capture, resolve) for k in {*capture.lengths, capture.default}}
    if not fixed[capture.default].cudagraph_capture_sizes:
        return  # Graphs are off.
    reach = {k: max(_batches(fixed[k], k), default=0) for k in capture.lengths}
    if _drafts_whole_block(config):
        # vLLM captures no drafter wider than the target, and this one is always at its widest.
        reach[max(reach)] = max((batch for k, batch in reach.items() if k), default=reach.get(0, 0))

    def merged(name: str) -> list[int]:
        return sorted({size for k in capture.lengths for size in getattr(fixed[k], name)})

    ours = config.compilation_config
    if _user_chose_sizes(config):
        sizes = merged("decode_cudagraph_capture_request_sizes")
    else:
        sizes = _shared_sizes(reach, len(_batches(fixed[capture.default], capture.default)))
    prefill_sizes = merged("prefill_cudagraph_capture_token_sizes")
    if ours.cudagraph_capture_sizes is not None or ours.max_cudagraph_capture_size is not None:
        # vLLM refuses these two beside the sizes below, which now hold what they came to.
        ours.cudagraph_capture_sizes = ours.max_cudagraph_capture_size = None
        if ours.max_decode_cudagraph_capture_tokens is None:
            ours.max_decode_cudagraph_capture_tokens = merged("cudagraph_capture_sizes")[-1]
    ours.decode_cudagraph_capture_request_sizes = sizes
    ours.prefill_cudagraph_capture_token_sizes = prefill_sizes
    capture._replace(reach=list(reach.values())).publish()


def _fixed(config: Any, length: int, capture: Capture, resolve: _Resolve) -> Any:
    """The compilation config that vLLM resolves for one fixed length, 0 being no drafter."""
    twin = copy.copy(config)
    settings = twin.compilation_config = copy.deepcopy(config.compilation_config)
    twin.speculative_config = copy.copy(config.speculative_config) if length else None
    if length:
        twin.speculative_config.num_speculative_tokens = length
        twin.speculative_config.num_speculative_tokens_per_batch_size = None
    if not capture.user_settings and any(getattr(settings, name) for name in _SETTINGS):
        # They are the model's own, as with gpt-oss, and depend on the length.
        for name in _SETTINGS:
            setattr(settings, name, None)
        twin.model_config = copy.copy(config.model_config)
        twin.model_config.config_updated = False
        twin.try_verify_and_update_config()
    resolve(twin)
    return settings


def _batches(settings: Any, length: int) -> list[int]:
    """The batch sizes with a full graph under a fixed length's settings."""
    from vllm.config.compilation import decode_cudagraph_capture_max_tokens

    sizes = settings.decode_cudagraph_capture_request_sizes or []
    tokens = decode_cudagraph_capture_max_tokens(settings)
    return [batch for batch, _ in _shapes(sizes, {length: max(sizes, default=0)}, tokens)]


def _shapes(sizes: list[int], reach: dict[int, int], tokens: int) -> Any:
    from vllm.config.compilation import decode_cudagraph_capture_shapes

    query_lens = {length + 1: batch for length, batch in reach.items()}
    return decode_cudagraph_capture_shapes(sizes, query_lens, tokens)


def _shared_sizes(reach: dict[int, int], fixed_graphs: int) -> list[int]:
    from vllm.platforms import current_platform

    grid = current_platform.get_decode_cudagraph_capture_grid(max(reach.values()))
    return within_budget(grid, lambda sizes: len(_shapes(sizes, reach, sys.maxsize)), fixed_graphs)


def _user_chose_sizes(config: Any) -> bool:
    settings = config.compilation_config
    return (
        settings.cudagraph_capture_sizes is not None
        or settings.decode_cudagraph_capture_request_sizes is not None
        or config.performance_mode == "interactivity"
    )


def _drafts_whole_block(config: Any) -> bool:
    return hasattr(config.speculative_config.speculator_config, "num_query_tokens")
