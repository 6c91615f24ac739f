"""One account of the bytes that the gateway holds for all its clients."""

import ctypes
from collections import Counter
from collections.abc import Callable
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
        self.by_tenant: Counter[str] = Counter()
        self.accounts: dict[str, set[Account]] = {}

    def headroom(self, size: int) -> int:
        return min(size * _HEADROOM, self.limit // _RESERVE)

    def victims(self, tenant: str, more: int, lacking: int) -> list["Account"]:
        """The requests to end so that a tenant gets its fair share. Empty if it has that."""
        share = (self.limit - self.limit // _RESERVE) // len(self.accounts)
        if self.by_tenant[tenant] + more > share:
            return []
        excess = {other: held - share for other, held in self.by_tenant.items() if held > share}
        # One that has not reached an engine loses least.
        candidates = [account for other in excess for account in self.accounts[other]]
        chosen = []
        for account in sorted(candidates, key=lambda each: (each.has_arrived, -each.size)):
            if excess[account.tenant] > 0 and lacking > 0:
                chosen.append(account)
                excess[account.tenant] -= account.size
                lacking -= account.size
        return chosen if lacking <= 0 else []


class Account:
    """One request's part, which another tenant's may take."""

    def __init__(self, buffers: Buffers, tenant: str, end: Callable[[], None]) -> None:
        self.buffers, self.tenant, self._end = buffers, tenant, end
        self.size = 0
        self.has_arrived = self.is_closed = False

    def __enter__(self) -> Self:
        self.buffers.accounts.setdefault(self.tenant, set()).add(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_closed:
            return
        self.charge(-self.size)
        self.is_closed, buffers = True, self.buffers
        buffers.accounts[self.tenant].remove(self)
        if not buffers.accounts[self.tenant]:
            del buffers.accounts[self.tenant], buffers.by_tenant[self.tenant]

    def charge(self, more: int) -> None:
        if not self.is_closed:
            self.size += more
            self.buffers.held += more
            self.buffers.by_tenant[self.tenant] += more

    def evict(self) -> None:
        """Its bytes count as free at once, and are within a turn of the event loop."""
        self.__exit__()
        self._end()


class Holding:
    """One body's, answer's or head's part of the account."""

    def __init__(self, owner: Buffers | Account, what: str) -> None:
        self._account = owner if isinstance(owner, Account) else None
        self._buffers = owner.buffers if isinstance(owner, Account) else owner
        self._what, self.size = what, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    @property
    def is_half_full(self) -> bool:
        return 2 * self._buffers.held > self._buffers.limit

    def require_room(self, size: int) -> list[Account]:
        """Takes nothing, so that a client cannot hold room with a mere promise of bytes.

        Gives the requests that would have to end for it.
        """
        buffers, account = self._buffers, self._account
        needed = size + buffers.headroom(size)
        if needed > buffers.limit:
            raise ApiError(
                413,
                "larger_than_buffers",
                f"The {self._what} ({size} bytes) can never fit in max_buffered_bytes "
                f"({buffers.limit}). Send or ask for less, or raise it.",
            )
        if (lacking := buffers.held - self.size + needed - buffers.limit) <= 0:
            return []
        if (
            account
            and not account.is_closed
            and (victims := buffers.victims(account.tenant, size - self.size, lacking))
        ):
            return victims
        raise no_room(self._what, buffers)

    def resize(self, size: int) -> None:
        if size == self.size:
            return
        for victim in self.require_room(size) if size > self.size else ():
            victim.evict()
        if self._buffers.held > _TRIM_ABOVE and size // _TRIM_EVERY != self.size // _TRIM_EVERY:
            _trim(0)
        if self._account:
            self._account.charge(size - self.size)
        else:
            self._buffers.held += size - self.size
        self.size = size


def no_room(what: str, buffers: Buffers) -> ApiError:
    message = (
        f"The server has no room for this {what} within max_buffered_bytes ({buffers.limit}). "
        "Try again shortly."
    )
    return unavailable("buffers_full", message, 2)
