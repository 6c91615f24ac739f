"""Works out what a step did, for the controller."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from draftgate.engine.length.readings import Batch, Decoding
from draftgate.speculation.step import Step


def count_step(batch: Batch, decoding: Decoding, length: int, seconds: float, steady: bool) -> Step:
    (ids, tokens), drafts = decoding, batch.drafts
    rest = batch.tokens - len(ids)
    if len(ids) == len(batch.sizes) and rest == length * len(drafts):
        drafted: Mapping[int, int] = {length: len(drafts)}
    else:
        drafted = _by_length(drafts[key] for key in ids if key in drafts)
    step = Step(length, drafted, _by_length(tokens), seconds, steady)
    step.prefill = rest - step.draft_tokens
    return step


def count_whole_requests(
    batch: Batch, decoding: Decoding, step: Step, holed: Container[str]
) -> Step:
    """The part of a step that the requests with whole drafter caches had."""
    kept = {key: tokens for key, tokens in zip(*decoding, strict=True) if key not in holed}
    return count_step(batch, (list(kept), list(kept.values())), step.length, step.seconds, False)


def _by_length(lists: Iterable[Sequence[int]]) -> Mapping[int, int]:
    lengths = list(map(len, lists))
    try:
        packed = bytes(lengths)
    except ValueError:
        return Counter(lengths)
    # Three times as quick as a Counter, which matters with hundreds of requests in a step.
    return {length: packed.count(length) for length in set(packed)}
