"""What is noted of one stream: all that vLLM's serving layer needs to write it again exactly.

Replicas of two releases may read each other's notes. `VERSION` changes with their meaning.
"""

import secrets
import time
from collections import Counter
from contextvars import ContextVar

import msgspec

from draftgate.messages.continuation import LAST_NOTE, NOTE

VERSION = 1
_LOST = b'data: {"error": {"message": "The engine has failed.", "code": 500}}\n\n'
"""The gateway passes nothing on after this. Before its own error, vLLM may close the blocks that
are open, which another engine is to go on with."""

Logprobs = list[list[tuple[int, float | None, int | None, str | None]]]
"""For each token, those that were ranked: id, logprob, rank and text."""


class Start(msgspec.Struct, array_like=True, tag="s"):
    version: int
    weights: str
    secret: str
    """The stream's ids are derived from it."""
    time: float


class Prompt(msgspec.Struct, array_like=True, tag="p"):
    number: int
    digest: str
    max_tokens: int
    """Unless the client set it, this is what the first engine's context left."""
    cached_tokens: int | None
    cache_creation_tokens: int | None


class Delta(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one choice gained."""

    index: int
    tokens: list[int]
    text: str
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: Logprobs | None = None


class Output(msgspec.Struct, array_like=True, omit_defaults=True, tag="o", gc=False):
    prompt: int
    deltas: list[Delta]
    predicted: tuple[int, int] | None = None
    """The request's accepted and rejected prediction tokens so far."""


Entry = Start | Prompt | Output
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(list[Entry]).decode


class CannotContinue(Exception):
    pass


class Journal:
    def __init__(self, weights: str, notes: bytes | None = None) -> None:
        """With `notes` it goes on from them. Raises CannotContinue."""
        self._unsent: list[Entry] = []
        self.is_open, self._says_end = True, False
        self.has_lost_engine = False
        self.refusal: str | None = None
        self.calls = 0
        """Of `generate`, one for each prompt."""
        self.is_merged = False
        """Whether outputs are noted where those of several prompts come together."""
        self.ids: Counter[str] = Counter()
        earlier = _read(notes) if notes is not None else []
        if notes is None:
            self._unsent.append(Start(VERSION, weights, secrets.token_hex(16), time.time()))
        start = next(iter(earlier or self._unsent), None)
        if not isinstance(start, Start) or start.version != VERSION:
            raise CannotContinue("another release of draftgate began it")
        if start.weights != weights:
            raise CannotContinue("it was begun with other weights, or another tokenizer")
        self.start = start
        self.prompts = {each.number: each for each in earlier if isinstance(each, Prompt)}
        self.earlier = [each for each in earlier if isinstance(each, Output)]

    def add(self, entry: Entry) -> None:
        if self.is_open:
            self._unsent.append(entry)

    def close(self) -> None:
        """What follows could not be made again exactly."""
        self._says_end, self.is_open = self._says_end or self.is_open, False

    def refuse(self, reason: str) -> CannotContinue:
        self.refusal = reason
        return CannotContinue(f"This stream cannot be continued: {reason}. Send it again.")

    def take(self) -> bytes:
        """The notes that have not been sent, as a line of a stream."""
        if self.has_lost_engine:
            return _LOST
        if self._says_end:
            self._says_end, self._unsent = False, []
            return LAST_NOTE
        if not (unsent := self._unsent):
            return b""
        self._unsent = []
        return b"%s%s\n" % (NOTE, _encode(unsent))


def _read(notes: bytes) -> list[Entry]:
    try:
        return [entry for line in notes.split(b"\n")[:-1] for entry in _decode(line)]
    except ValueError:
        raise CannotContinue("another release of draftgate began it") from None


current: ContextVar[Journal | None] = ContextVar("journal", default=None)
