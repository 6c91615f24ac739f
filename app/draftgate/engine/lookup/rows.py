"""Works out where each of a step's drafts came from, and how much of it was accepted."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from itertools import repeat
from typing import NamedTuple

from draftgate.engine.length.readings import Batch, Decoding
from draftgate.engine.lookup.texts import Texts
from draftgate.speculation.counters import Counters
from draftgate.speculation.lookup.matches import NO_MATCH, SOURCES, Row, kind_of


class Rows(NamedTuple):
    each: list[Row]
    """In the order of the step's decoding requests."""
    counts: Counter[Row]


def read_rows(
    batch: Batch, decoding: Decoding, head: int, matches: Mapping[str, int], texts: Texts
) -> Rows:
    """`matches` are the workers'. The scheduler's own proposals go ahead of them."""
    ids = decoding.ids
    verified = list(map(len, map(batch.drafts.get, ids, repeat(()))))
    rows = list(
        map(_row, map(matches.get, ids, repeat(0)), verified, decoding.gained, repeat(head))
    )
    for index, key in enumerate(ids) if texts.by_id else ():
        if not ((text := texts.by_id.get(key)) and (proposal := text.proposal)):
            continue
        text.proposal = None
        if not proposal.copied:
            if rows[index].kind == NO_MATCH:
                rows[index] = rows[index]._replace(kind=proposal.kind)
            continue
        drafted = min(verified[index], proposal.copied)
        accepted = min(decoding.gained[index] - 1, drafted)
        rows[index] = Row(proposal.kind, True, drafted, accepted)
        if proposal.kind.source == "prediction":
            # An answer may have ended within the draft.
            text.accepted += min(accepted, len(decoding.tokens[index]))
            text.rejected += drafted - accepted
    return Rows(rows, Counter(rows))


@cache
def _row(match: int, verified: int, gained: int, head: int) -> Row:
    drafted = verified if match > 0 else min(verified, head)
    return Row(kind_of("lookup", abs(match)), match > 0, drafted, min(gained - 1, drafted))


def by_source(batch: Batch, decoding: Decoding, rows: Rows | None) -> Counters:
    sizes = list(map(len, map(batch.drafts.get, decoding.ids, repeat(()))))
    verified, gained = sum(sizes), sum(decoding.gained) - len(sizes)
    drafts, drafted, accepted = ([0] * len(SOURCES) for _ in range(3))
    if rows is None:
        drafts[0], drafted[0], accepted[0] = len(sizes) - sizes.count(0), verified, gained
    for row, count in rows.counts.items() if rows else ():
        index = SOURCES.index(row.kind.source) if row.copied else 0
        drafts[index] += count * bool(row.drafted)
        drafted[index] += count * row.drafted
        accepted[index] += count * row.accepted
    padding = SOURCES.index("padding")
    drafts[padding] = len(sizes) - sizes.count(0) - sum(drafts)
    drafted[padding], accepted[padding] = verified - sum(drafted), gained - sum(accepted)
    return Counters(
        source_drafts=tuple(drafts),
        source_draft_tokens=tuple(drafted),
        source_accepted_tokens=tuple(accepted),
    )
