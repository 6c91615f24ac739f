"""Measuring JSON without building it: a parser holds the interpreter's lock until it is done."""

import array
import itertools
import operator
from collections.abc import Iterator
from typing import Literal

PIECE = 2**17
"""Bytes scanned in one step. Other threads run between steps."""
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_OPEN, _CLOSE, _COMMA = b"\x01", b"\xff", b"\x00"
_AS_STEPS = bytes.maketrans(b"[{]},", _OPEN * 2 + _CLOSE * 2 + _COMMA)
# vLLM validates each message and each key in Python, and a list of ids in one go.
OBJECT, MEMBER = 40, 12


def excess(
    text: bytes, max_depth: int, max_values: float, piece_size: int = PIECE
) -> Literal["depth", "values"] | None:
    """Which limit the text passes first. An object and each of its members weigh more."""
    if text.count(b"[") + text.count(b"{") <= max_depth and 1 + _weight(text) <= max_values:
        return None
    depth, values = 0, 1
    for piece in _structure(text, piece_size):
        steps = array.array("b", piece.translate(_AS_STEPS, b",:"))
        if max(itertools.accumulate(steps, initial=depth)) > max_depth:
            return "depth"
        values += _weight(piece)
        if values > max_values:
            return "values"
        depth += sum(steps)
        if depth < 0:
            break  # Malformed, and a parser gets no further either.
    return None


def items(text: bytes, piece_size: int = PIECE) -> int:
    """The length of an array that is not empty."""
    depth, count = 0, 1
    for piece in _structure(text, piece_size):
        steps = array.array("b", piece.translate(_AS_STEPS, b":"))
        depths = itertools.accumulate(steps, initial=depth)
        count += operator.countOf(itertools.compress(depths, map(operator.not_, steps)), 1)
        depth += sum(steps)
    return count


def _weight(marks: bytes) -> int:
    """Each opening bracket and each comma is followed by a value."""
    heavy = (1 + OBJECT) * marks.count(b"{") + MEMBER * marks.count(b":")
    return marks.count(b"[") + marks.count(b",") + heavy


def _structure(text: bytes, piece_size: int) -> Iterator[bytes]:
    """The brackets, commas and colons outside strings."""
    escaped = in_string = 0
    for start in range(0, len(text), piece_size):
        piece = text[start : start + piece_size]
        if escaped or b"\\" in piece:
            piece = (b"\\" * escaped + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
            escaped = piece.endswith(b"\\")
        parts = piece.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
