"""Works out what a step did, for the controller."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import compress

from draftgate.engine.length.readings import Batch, Decoding
from draftgate.engine.lookup.rows import Rows
from draftgate.speculation.lookup.matches import Row
from draftgate.speculation.lookup.policy import Policy, Timing
from draftgate.speculation.step import Copying, Step


def count_step(batch: Batch, decoding: Decoding, length: int, seconds: float, steady: bool) -> Step:
    (ids, tokens, _), drafts = decoding, batch.drafts
    rest = batch.tokens - len(ids)
    drafted = _by_length(filter(None, map(drafts.get, ids)))
    step = Step(length, drafted, _by_length(tokens), seconds, steady)
    step.prefill = rest - step.draft_tokens
    return step


def count_whole_requests(
    batch: Batch, decoding: Decoding, step: Step, holed: Container[str], rows: Rows | None
) -> Step:
    """The drafter's part of a step among the requests with whole caches."""
    is_whole = [key not in holed for key in decoding.ids]
    if rows:
        return _drafters_part(Counter(compress(rows.each, is_whole)), step.length)
    ids, tokens = list(compress(decoding.ids, is_whole)), list(compress(decoding.tokens, is_whole))
    return count_step(batch, Decoding(ids, tokens, []), step.length, step.seconds, False)


def without_copies(step: Step, rows: Rows, timing: Timing, policy: Policy) -> Step:
    """The step as if all its drafts had had the drafter's length, which the controller judges."""
    own = _drafters_part(rows.counts, step.length)
    copies = {step.length: step.requests - own.requests} if step.length else {}
    alike = Step(step.length, Counter(own.drafted) + Counter(copies), step.emitted, step.seconds)
    alike.steady, alike.prefill = step.steady, step.prefill
    if alike.draft_tokens != step.draft_tokens:
        alike.seconds = policy.seconds_at(timing, alike.draft_tokens / step.requests)
    alike.copying = Copying(own, step.seconds - alike.seconds, timing.drafter_seconds)
    return alike


def _drafters_part(rows: Mapping[Row, int], length: int) -> Step:
    drafted: Counter[int] = Counter()
    emitted: Counter[int] = Counter()
    for row, count in rows.items():
        if not row.copied:
            drafted[row.drafted] += count
            emitted[row.accepted + 1] += count
    del drafted[0]
    return Step(length, drafted, emitted, 0.0, steady=False)


def _by_length(lists: Iterable[Sequence[int]]) -> Mapping[int, int]:
    lengths = list(map(len, lists))
    try:
        packed = bytes(lengths)
    except ValueError:
        return Counter(lengths)
    # Three times as quick as a Counter, which matters with hundreds of requests in a step.
    return {length: packed.count(length) for length in set(packed)}
