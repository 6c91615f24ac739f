"""Waiting for a state without polling it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any


class Notifier:
    """Whoever changes a state calls `notify`, and those that wait for it look again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def changed(self, timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """False if the time ran out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._event.wait()
        return bool(condition())


async def first_of(*events: Awaitable[Any], timeout: float | None = None) -> bool:
    """False if none ends in time. Coroutines are cancelled afterwards, and futures left alone."""
    futures = [asyncio.ensure_future(event) for event in events]
    try:
        done, _ = await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for event, future in zip(events, futures, strict=True):
            if future is not event:
                future.cancel()
    return bool(done)
