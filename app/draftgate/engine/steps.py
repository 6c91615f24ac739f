"""Reads what a step did from the scheduler's output and the model runner's."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any

from draftgate.speculation.step import Step

Decoding = tuple[list[str], list[list[int]]]
"""Request ids, and the tokens that each gained."""


def decoding_requests(output: Any, result: Any, live: Container[str]) -> Decoding:
    cached = output.scheduled_cached_reqs
    ids, tokens = result.req_ids, result.sampled_token_ids or []
    only_decodes = not output.scheduled_new_reqs and all(cached.num_output_tokens)
    # Under V2 a resumed request counts as new, and 0.35 has dropped the field.
    resumed = getattr(cached, "resumed_req_ids", ())
    only_decodes = only_decodes and not resumed and len(tokens) == len(ids)
    if only_decodes and all(tokens) and all(map(live.__contains__, ids)):
        return ids, tokens
    sampled = dict(zip(ids, tokens, strict=False))
    sizes, drafts = output.num_scheduled_tokens, output.scheduled_spec_decode_tokens
    ids = [
        key
        for key, produced in zip(cached.req_ids, cached.num_output_tokens, strict=True)
        if produced and key in live and sampled.get(key) and (key in drafts or sizes[key] == 1)
    ]
    return ids, [sampled[key] for key in ids]


def count_step(output: Any, decoding: Decoding, length: int, seconds: float, steady: bool) -> Step:
    (ids, tokens), drafts = decoding, output.scheduled_spec_decode_tokens
    whole = len(ids) == len(output.num_scheduled_tokens)
    rest = output.total_num_scheduled_tokens - len(ids)
    if whole and rest == length * len(drafts):
        drafted: Mapping[int, int] = {length: len(drafts)}
    else:
        drafted = _by_length(drafts[key] for key in ids if key in drafts)
    step = Step(length, drafted, _by_length(tokens), seconds, steady)
    step.prefill = rest - step.draft_tokens
    return step


def count_witnesses(output: Any, decoding: Decoding, step: Step, holed: Container[str]) -> Step:
    """The part of a step that the requests with whole drafter caches had."""
    kept = {key: tokens for key, tokens in zip(*decoding, strict=True) if key not in holed}
    return count_step(output, (list(kept), list(kept.values())), step.length, step.seconds, False)


def _by_length(lists: Iterable[list[int]]) -> Mapping[int, int]:
    lengths = list(map(len, lists))
    try:
        packed = bytes(lengths)
    except ValueError:
        return Counter(lengths)
    # Three times as quick as a Counter, which matters with hundreds of requests in a step.
    return {length: packed.count(length) for length in set(packed)}
