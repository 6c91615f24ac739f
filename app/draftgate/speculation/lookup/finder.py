"""Finds where the end of a request's text stands earlier in it, or in its prediction.

Each token is held as one character, since Python searches text at the speed of C.
"""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from draftgate.speculation.lookup.matches import SIZES, Kind, kind_of

_SURE = SIZES[-1]
_SEARCHED = (*SIZES, 4 * _SURE)
"""The last tells apart places that begin alike, such as the lines of a table."""


class Match(NamedTuple):
    kind: Kind
    tokens: list[int]
    """What followed it."""


class Finder:
    """For one request. It holds nothing of any other."""

    def __init__(self, prompt: Iterable[int], prediction: Iterable[int] = ()) -> None:
        self._text = _as_text(prompt)
        predicted, lead = _as_text(prediction), self._text[-_SURE:]
        # With the prompt's end before it, the prediction matches from the first token on.
        self._prediction = predicted and lead + predicted
        # In each of the two, the place of the token that should come next.
        self._copying, self._predicting = 0, len(lead)
        self._last_sure = len(lead)

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += (added := _as_text(tokens))
        self._copying += len(added) if self._copying else 0
        self._predicting += len(added)

    def find(self, count: int, *, in_own_text: bool) -> Match | None:
        """The longer match, with up to `count` tokens. The prediction wins a tie."""
        predicted = self._in_prediction(count) if self._prediction else None
        if not in_own_text or (predicted and predicted.kind.size == _SURE):
            return predicted
        own = self._in_own_text(count)
        return (
            own if own and not (predicted and predicted.kind.size >= own.kind.size) else predicted
        )

    def _in_own_text(self, count: int) -> Match | None:
        """It stays with the passage that it is copying, and else takes the latest longest match."""
        text, size = self._text, _SURE
        if not (self._copying and text.endswith(text[-size:], 0, self._copying)):
            end, size = len(text) - 1, 0
            for longer in _SEARCHED:
                if (at := text.rfind(text[-longer:], 0, end)) < 0:
                    break
                end, size = at + longer, longer
            self._copying = end if size else 0
        if not size:
            return None
        # A passage that runs into the text's end goes on by repeating itself.
        following = text[self._copying : self._copying + count]
        tokens = (following * -(-count // len(following)))[:count]
        return Match(kind_of("lookup", size), list(map(ord, tokens)))

    def _in_prediction(self, count: int) -> Match | None:
        """Where it has lost its place, it looks on from the last sure one, and then back."""
        text, predicted, size = self._text, self._prediction, _SURE
        if not (self._predicting <= len(predicted) and self._agrees_at(self._predicting)):
            size = 0
            for longer in _SEARCHED:
                end = text[-longer:]
                at = predicted.find(end, max(0, self._last_sure - longer), -1)
                if len(end) < longer or (at < 0 and (at := predicted.rfind(end, 0, -1)) < 0):
                    break
                self._predicting, size = at + longer, longer
        if size >= _SURE:
            self._last_sure = self._predicting
        following = predicted[self._predicting : self._predicting + count] if size else ""
        return Match(kind_of("prediction", size), list(map(ord, following))) if following else None

    def _agrees_at(self, place: int) -> bool:
        return self._prediction.endswith(self._text[-_SURE:], 0, place)


def _as_text(tokens: Iterable[int]) -> str:
    """No vocabulary is as large as Unicode, but a placeholder for an image may be any number."""
    return "".join([chr(t if 0 <= t <= sys.maxunicode else sys.maxunicode) for t in tokens])
