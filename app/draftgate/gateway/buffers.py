"""One account of the bytes that the gateway holds for all its clients."""

import ctypes
from typing import Self

from draftgate.gateway.errors import ApiError, unavailable

# A holding must leave this many times its own size free, up to an eighth of the whole. So large
# ones are refused first, and small ones still pass.
_HEADROOM = 64
_RESERVE = 8
# Growing buffers leave holes in glibc's heap, which would add half as much again to the account.
_TRIM_ABOVE, _TRIM_EVERY = 2**27, 2**23
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: None)


class Buffers:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.unchecked = 0
        """The part of `held` that is heads still arriving, whose key has not been seen."""

    def headroom(self, size: int) -> int:
        return min(size * _HEADROOM, self.limit // _RESERVE)


class Holding:
    """One body's, answer's or head's part of the account."""

    def __init__(self, buffers: Buffers, what: str) -> None:
        self._buffers, self._what = buffers, what
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def require_room(self, size: int) -> None:
        """Takes nothing, so that a client cannot hold room with a mere promise of bytes."""
        buffers = self._buffers
        needed = size + buffers.headroom(size)
        if needed > buffers.limit:
            raise ApiError(
                413,
                "larger_than_buffers",
                f"The {self._what} ({size} bytes) can never fit in max_buffered_bytes "
                f"({buffers.limit}). Send or ask for less, or raise it.",
            )
        if buffers.held - self.size + needed > buffers.limit:
            raise unavailable(
                "buffers_full",
                f"The server has no room for this {self._what} within max_buffered_bytes "
                f"({buffers.limit}). Try again shortly.",
                2,
            )

    def resize(self, size: int) -> None:
        if size > self.size:
            self.require_room(size)
        if self._buffers.held > _TRIM_ABOVE and size // _TRIM_EVERY != self.size // _TRIM_EVERY:
            _trim(0)
        self._buffers.held += size - self.size
        self.size = size
