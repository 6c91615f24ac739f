"""Reading from something that may be stuck."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Polled(Generic[T]):
    """The last answer of a source, with at most one read under way."""

    def __init__(self, read: Callable[[], Awaitable[T]]) -> None:
        self._read = read
        self._task: asyncio.Task[None] | None = None
        self.value: T | None = None
        self.error: Exception | None = None
        """Why the latest read failed. None while it is under way."""
        self.as_of = -math.inf
        """When the read that gave `value` began."""

    async def refresh(self, patience: float) -> bool:
        """Wait that long for an answer newer than this call, and say whether one came."""
        asked = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                # A read already under way may predate what the caller wants to see.
                for _ in range(2):
                    if self._task is None or self._task.done():
                        self._task = asyncio.create_task(self._update())
                    await asyncio.wait([self._task])
                    if self.as_of >= asked:
                        break
        return self.as_of >= asked

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _update(self) -> None:
        began, self.error = time.monotonic(), None
        try:
            self.value, self.as_of = await self._read(), began
        except Exception as error:
            self.error = error
