"""Measuring JSON without building it: a parser holds the interpreter's lock until it is done."""

import array
import itertools
import operator
from collections.abc import Iterator
from typing import Literal

PIECE = 2**17
"""Bytes scanned in one step. Other threads run between steps."""
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_OPEN, _CLOSE, _COMMA = b"\x01", b"\xff", b"\x00"
_AS_STEPS = bytes.maketrans(b"[{]},", _OPEN * 2 + _CLOSE * 2 + _COMMA)


def excess(
    text: bytes, max_depth: int, max_values: float, piece_size: int = PIECE
) -> Literal["depth", "values"] | None:
    """Which limit the text passes first. An empty array or object counts as two values."""
    opened = text.count(b"[") + text.count(b"{")
    if opened <= max_depth and 1 + opened + text.count(b",") <= max_values:
        return None
    depth, values = 0, 1
    for piece in _steps(text, piece_size):
        steps = array.array("b", piece.replace(_COMMA, b""))
        if max(itertools.accumulate(steps, initial=depth)) > max_depth:
            return "depth"
        values += len(piece) - piece.count(_CLOSE)
        if values > max_values:
            return "values"
        depth += sum(steps)
        if depth < 0:
            break  # Malformed, and a parser gets no further either.
    return None


def deeper_than(text: bytes, limit: int, piece_size: int = PIECE) -> bool:
    return excess(text, limit, float("inf"), piece_size) == "depth"


def items(text: bytes, piece_size: int = PIECE) -> int:
    """The length of an array that is not empty."""
    depth, count = 0, 1
    for piece in _steps(text, piece_size):
        steps = array.array("b", piece)
        depths = itertools.accumulate(steps, initial=depth)
        count += operator.countOf(itertools.compress(depths, map(operator.not_, steps)), 1)
        depth += sum(steps)
    return count


def _steps(text: bytes, piece_size: int) -> Iterator[bytes]:
    """Each bracket and comma outside strings, as the change that it makes to the depth."""
    escaped = in_string = 0
    for start in range(0, len(text), piece_size):
        piece = text[start : start + piece_size]
        if escaped or b"\\" in piece:
            piece = (b"\\" * escaped + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
            escaped = piece.endswith(b"\\")
        parts = piece.translate(_AS_STEPS, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
