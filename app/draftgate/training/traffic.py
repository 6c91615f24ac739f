"""The prompts of a round: those that are new since the last one, and a share of the older."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftgate.capture.records import Owner
from draftgate.capture.uses import Use, note_use
from draftgate.drafters.revisions.state import State
from draftgate.measuring.progress import say
from draftgate.prompts.captured import Audience, TooFew, is_captured, load_traffic, shortfall
from draftgate.prompts.sample import load_sample
from draftgate.training.split import FEWEST_PROMPTS, Split, question, split

MOST_PROMPTS = 200_000
_OLDER_SHARE = 0.25
"""Of a round's prompts, so that the head does not forget."""


@dataclass(frozen=True)
class RoundsTraffic:
    prompts: Split
    summary: str
    owners: frozenset[Owner] = frozenset()
    until: float | None = None
    digest: str | None = None
    """With `until`, where the next round begins."""


def read_round(
    path: Path, audience: Audience, state: State, max_age: float | None, encoding: str | None
) -> RoundsTraffic:
    """Raises `TooFew`. Nothing is carried over, so what has left the folder is in no round."""
    if not is_captured(path):
        sample = load_sample(path, audience, MOST_PROMPTS, encoding)
        if sample.digest == state.prompts_digest:
            raise TooFew(f"{path} has not changed since the last round")
        summary = f"{len(sample.prompts):,} prompts from {path}"
        return RoundsTraffic(split(sample.prompts), summary, digest=sample.digest)
    now, since = time.time(), -1 if state.trained_until is None else state.trained_until

    def is_live(at: float) -> bool:
        # Only a running server deletes expired records. Those in format 1 have no time.
        return not max_age or at >= now - max_age

    new = load_traffic(path, audience, MOST_PROMPTS, lambda at: at > since and is_live(at))
    if (count := len(set(map(question, new.prompts)))) < FEWEST_PROMPTS:
        lack = f"{count} different prompts are new, and a round takes {FEWEST_PROMPTS} or more"
        raise TooFew(". ".join(filter(None, [lack, shortfall(path)])))
    prompts, owners = list(new.prompts), new.owners
    with suppress(TooFew):
        wanted = round(count * _OLDER_SHARE / (1 - _OLDER_SHARE))
        older = load_traffic(path, audience, wanted, lambda at: at <= since and is_live(at), since)
        # Spread among the new, since the cap on disk may cut the list short.
        for place, prompt in enumerate(older.prompts):
            prompts.insert(place * (len(new.prompts) // wanted + 1), prompt)
        owners |= older.owners
    summary = f"{len(new.prompts):,} new prompts and {len(prompts) - len(new.prompts):,} older ones"
    # A replica whose clock is ahead must not hide what the others capture meanwhile.
    return RoundsTraffic(split(prompts, shortfall(path)), summary, owners, min(new.latest, now))


def note_head(prompts: Path, head: Path, start: str | None, owners: frozenset[Owner]) -> None:
    """So that `forget` can name this head."""
    folder = prompts if prompts.is_dir() else prompts.parent
    try:
        note_use(
            folder, Use(str(head.resolve()), start and str(Path(start).resolve()), list(owners))
        )
    except OSError as error:
        say(f"`forget` will not know of this head: {folder} cannot be written ({error.strerror}).")
