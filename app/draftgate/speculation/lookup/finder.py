"""Finds where the end of a request's text stands earlier in it, or in its prediction.

Each token is held as one character, since Python searches text at the speed of C.
"""

import sys
from collections.abc import Iterable
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from draftgate.speculation.lookup.matches import RESUMED, SIZES, Kind, Source, kind_of

_FIRM, _SURE = SIZES[-2:]
_SEARCHED = (*SIZES, 4 * _SURE)
"""The last tells apart places that begin alike, such as the lines of a table."""
_NEAR = 12
"""The most tokens that an edit is expected to put in or take out. After more, it searches anew."""


class Match(NamedTuple):
    kind: Kind
    tokens: list[int]
    """What followed it."""


class _Place(NamedTuple):
    at: int
    """Where the source goes on."""
    known: int
    """The length of the text that leads up to there."""
    size: int
    """The tokens before it in which the two agree."""

    def followed(self, text: str, source: str) -> "_Place":
        """As far on as they still agree."""
        added = text[self.known :]
        same = sum(takewhile(bool, map(eq, added, source[self.at : self.at + len(added)])))
        return _Place(self.at + same, self.known + same, self.size + same)


class _Follower:
    """Stays with the passage of a source that the text is copying, through an edit too."""

    def __init__(self, name: Source, start: _Place | None = None) -> None:
        self._name, self._guess = name, start
        self._firm = _Place(0, 0, 0)
        """Where the text last followed a passage for some way."""

    def find(self, text: str, source: str, count: int) -> Match | None:
        guess = self._guess and self._guess.followed(text, source)
        if guess and guess.size >= _FIRM:
            self._firm = guess
        if guess and guess.known == len(text) and guess.size >= _SURE and guess.at < len(source):
            kind = Kind(self._name, _SURE)
        else:
            guess = self._search(text, source)
            kind = kind_of(self._name, guess.size if guess else 0)
            if not (guess and guess.size >= _SURE) and (near := self._past_edit(text, source)):
                guess = near
                kind = Kind(self._name, _SURE if near.size >= SIZES[1] else RESUMED)
        self._guess = guess
        if not guess:
            return None
        following = source[guess.at : guess.at + count]
        if self._name == "lookup":
            # A passage that runs into the text's end goes on by repeating itself.
            following = (following * -(-count // len(following)))[:count]
        return Match(kind, list(map(ord, following)))

    def _search(self, text: str, source: str) -> _Place | None:
        """The longest match: in a prediction the next one, and otherwise the latest."""
        found = None
        for size in _SEARCHED:
            end, at = text[-size:], -1
            if self._name == "prediction":
                at = source.find(end, max(0, self._firm.at - size), -1)
            if len(end) < size or (at < 0 and (at := source.rfind(end, 0, -1)) < 0):
                break
            found = _Place(at + size, len(text), size)
        return found

    def _past_edit(self, text: str, source: str) -> _Place | None:
        """Just after where the passage broke off. With no match there, one token was replaced."""
        broke, since = self._firm.at, len(text) - self._firm.known
        if not (self._firm.size and 0 < since <= _NEAR and broke + 1 < len(source)):
            return None
        for size in range(min(since, _SURE), 0, -1):
            if (at := source.find(text[-size:], broke, min(broke + _NEAR, len(source) - 1))) >= 0:
                return _Place(at + size, len(text), size)
        return _Place(broke + 1, len(text), 0) if since <= SIZES[0] else None


class Finder:
    """For one request. It holds nothing of any other."""

    def __init__(self, prompt: Iterable[int], prediction: Iterable[int] = ()) -> None:
        self._text, self._prediction = _as_text(prompt), _as_text(prediction)
        self._copying = _Follower("lookup")
        self._predicting = _Follower("prediction", _Place(0, len(self._text), _SURE))

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += _as_text(tokens)

    def find(self, count: int, *, in_own_text: bool) -> Match | None:
        """The longer match, with up to `count` tokens. The prediction wins a tie."""
        text = self._text
        predicted = (
            self._predicting.find(text, self._prediction, count) if self._prediction else None
        )
        if not in_own_text or (predicted and predicted.kind.size == _SURE):
            return predicted
        own = self._copying.find(text, text, count)
        return (
            own if own and not (predicted and predicted.kind.size >= own.kind.size) else predicted
        )


def _as_text(tokens: Iterable[int]) -> str:
    """No vocabulary is as large as Unicode, but a placeholder for an image may be any number."""
    return "".join([chr(t if 0 <= t <= sys.maxunicode else sys.maxunicode) for t in tokens])
