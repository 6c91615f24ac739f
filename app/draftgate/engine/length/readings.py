"""The edge of the package: vLLM's scheduler objects and statistics, read into typed values."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from draftgate.messages.steering import ACTION, DrafterAction, WorkerReport
from draftgate.speculation.counters import Counters

REQUEST_KEY = "num_speculative_tokens"
# On vLLM's V1 runner the other methods can only draft their full length, so we cut their drafts.
V1_VARIABLE_METHODS = ("ngram", "eagle", "eagle3", "mtp", "draft_model")


class Decoding(NamedTuple):
    """A step's live, decoding requests."""

    ids: list[str]
    tokens: list[list[int]]
    """Those that each gained. vLLM trims them in place at a stop."""
    gained: list[int]
    """Their numbers before that."""


class Layout(NamedTuple):
    """How an engine takes a change of length."""

    cuts: bool
    """Whether the drafter always drafts its full length."""
    lag: int
    """The steps until a new length is verified: one for each stage of a pipeline."""


class Batch(NamedTuple):
    """What a step was scheduled to do."""

    sizes: Mapping[str, int]
    """Tokens, by request."""
    drafts: Mapping[str, Sequence[int]]
    tokens: int
    continues: bool
    """Whether it has a request that an earlier step had."""
    action: DrafterAction


def layout(scheduler: Any) -> Layout | None:
    """None where vLLM has dropped its table of lengths, so that a change is not safe."""
    if scheduler.dynamic_sd_lookup is None:
        return None
    config = scheduler.vllm_config
    cuts = runner(scheduler) != "v2" and drafts_full_length(config.speculative_config)
    return Layout(cuts, config.parallel_config.pipeline_parallel_size)


def drafts_full_length(drafter: Any) -> bool:
    """Under Model Runner V1."""
    return bool(drafter.method not in V1_VARIABLE_METHODS or drafter.parallel_drafting)


def runner(scheduler: Any) -> Literal["v1", "async v1", "v2"]:
    config = scheduler.vllm_config
    if getattr(config, "use_v2_model_runner", True):
        return "v2"
    return "async v1" if config.scheduler_config.async_scheduling else "v1"


def longest_draft(scheduler: Any, requests: int) -> int:
    """A longer one would not let all these requests into one step."""
    return int(min(scheduler.num_spec_tokens, scheduler.max_num_scheduled_tokens // requests - 1))


def awaits_draft(request: Any) -> bool:
    """Whether it is decoding, and the scheduler has all its tokens."""
    is_current = request.num_computed_tokens == request.num_tokens - 1
    return bool(request.sampling_params and not request.is_prefill_chunk and is_current)


def runs_on_ray(scheduler: Any) -> bool:
    parallel = scheduler.vllm_config.parallel_config
    return getattr(parallel, "distributed_executor_backend", None) == "ray"


def has_kv_connector(scheduler: Any) -> bool:
    return bool(scheduler.vllm_config.kv_transfer_config)


def past_prompt(scheduler: Any) -> dict[str, bool]:
    """Each running request, and whether its prompt has been read."""
    return {
        request.request_id: request.num_computed_tokens >= request.num_prompt_tokens
        for request in scheduler.running
    }


def request_limit(request: Any) -> int | None:
    """The length that a client asked for. The gateway refuses bad ones; here they mean no limit."""
    extra = request.sampling_params and request.sampling_params.extra_args
    value = (extra or {}).get(REQUEST_KEY)
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return int(number) if number >= 0 and number.is_integer() else None


def batch(output: Any) -> Batch:
    return Batch(
        output.num_scheduled_tokens,
        output.scheduled_spec_decode_tokens,
        output.total_num_scheduled_tokens,
        bool(output.scheduled_cached_reqs.req_ids),
        getattr(output, ACTION, "run"),
    )


def decoding(output: Any, result: Any, live: Container[str]) -> Decoding:
    cached = output.scheduled_cached_reqs
    ids, tokens = result.req_ids, result.sampled_token_ids or []
    only_decodes = not output.scheduled_new_reqs and all(cached.num_output_tokens)
    # Under V2 a resumed request counts as new, and 0.35 has dropped the field.
    resumed = getattr(cached, "resumed_req_ids", ())
    only_decodes = only_decodes and not resumed and len(tokens) == len(ids)
    if only_decodes and all(tokens) and all(map(live.__contains__, ids)):
        return Decoding(ids, tokens, list(map(len, tokens)))
    sampled = dict(zip(ids, tokens, strict=False))
    sizes, drafts = output.num_scheduled_tokens, output.scheduled_spec_decode_tokens
    ids = [
        key
        for key, produced in zip(cached.req_ids, cached.num_output_tokens, strict=True)
        if produced and key in live and sampled.get(key) and (key in drafts or sizes[key] == 1)
    ]
    tokens = [sampled[key] for key in ids]
    return Decoding(ids, tokens, list(map(len, tokens)))


def worker_report(result: Any) -> WorkerReport | None:
    found: WorkerReport | None = getattr(getattr(result, "req_ids", None), "report", None)
    return found


def worker_matches(result: Any) -> dict[str, int]:
    matches = getattr(result.req_ids, "matches", None)
    return dict(zip(result.req_ids, matches, strict=True)) if matches else {}


def has_sampled(result: Any) -> bool:
    """Only a step that sampled can have a report. With no result, none will ever come."""
    return result is None or bool(result.sampled_token_ids)


def generated(iteration_stats: Any) -> Counters:
    if iteration_stats is None or not (tokens := iteration_stats.num_generation_tokens):
        return Counters()
    return Counters(
        output_tokens=tokens,
        decode_steps=len(iteration_stats.inter_token_latencies_iter),
        decode_tokens=max(0, tokens - len(iteration_stats.time_to_first_tokens_iter)),
    )


def drafted(scheduler_stats: Any) -> Counters | None:
    if scheduler_stats is None or (stats := scheduler_stats.spec_decoding_stats) is None:
        return None
    verified, verified_at = verified_counts(stats)
    return Counters(
        drafts=stats.num_drafts,
        draft_tokens=verified,
        accepted_tokens=stats.num_accepted_tokens,
        position_draft_tokens=tuple(verified_at),
        position_accepted_tokens=tuple(stats.num_accepted_tokens_per_pos),
    )


def cache_usage(scheduler_stats: Any) -> float | None:
    return None if scheduler_stats is None else float(scheduler_stats.kv_cache_usage)


def verified_counts(stats: Any) -> tuple[int, list[int]]:
    """The draft tokens that the target verified in a step: in all, and by position."""
    if hasattr(stats, "num_verified_tokens"):
        return stats.num_verified_tokens, stats.num_verified_tokens_per_pos
    return stats.num_draft_tokens, stats.num_draft_tokens_per_pos
