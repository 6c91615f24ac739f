"""What the supervisor and an engine tell each other about new weights for the head."""

from typing import Literal

from draftgate.messages.launch import Message

HEAD_ROUTE = "/draftgate/head"
UTILITY = "draftgate_head"
"""The method added to EngineCore, which takes a `HeadOrder` and answers with a `HeadReport`."""
BASE = "base"
"""Stands for the checkpoint that the engine started with."""


class HeadOrder(Message):
    verb: Literal["report", "read", "try", "serve"] = "report"
    """`read` has the workers read the files beside their steps, and is repeated until they have.
    `try` loads the weights for a turn of a trial. `serve` loads them for good, and ends a trial."""
    revision: str = BASE
    files: tuple[str, ...] = ()


class HeadReport(Message):
    obstacle: str | None = None
    """Why this engine can take no weights."""
    error: str | None = None
    """Why it did not take these. It has those that it had before."""
    waits: bool = False
    """Whether the order must be repeated: the files are still being read, or the model sleeps."""
    seconds: float = 0
    """For which the order held up the engine's steps."""
    length: int = 0
    """The proposal length of this turn."""
    drafts: int = 0
    """This and the next two count only requests that these weights have seen from their start."""
    accepted: int = 0
    finished: int = 0
    running: int = 0
    """The requests that were under way when the turn began."""


def combined(ranks: list[HeadReport]) -> HeadReport:
    if failed := next((each for each in ranks if each.obstacle or each.error), None):
        return failed
    counts = ("drafts", "accepted", "finished", "running")
    totals = {name: sum(getattr(each, name) for each in ranks) for name in counts}
    longest = {name: max(getattr(each, name) for each in ranks) for name in ("seconds", "length")}
    return HeadReport(**totals, **longest, waits=any(each.waits for each in ranks))
