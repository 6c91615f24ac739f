"""Running out of file descriptors: telling it from other errors, and saying so."""

import errno
import logging
import math
import resource
import time

log = logging.getLogger(__name__)

_LASTS_SECONDS = 2
_TOLD_EVERY_SECONDS = 30


def exhausted(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


class Shortage:
    def __init__(self) -> None:
        self._seen = self._told = -math.inf

    @property
    def is_on(self) -> bool:
        return time.monotonic() - self._seen < _LASTS_SECONDS

    def note(self, error: OSError) -> bool:
        """Says whether the error is for want of a descriptor, and logs that now and then."""
        if not exhausted(error):
            return False
        self._seen = time.monotonic()
        if self._seen - self._told >= _TOLD_EVERY_SECONDS:
            self._told = self._seen
            log.error("%s. Until some are free, new requests wait or get a 503", _explain(error))
        return True


def _explain(error: OSError) -> str:
    if error.errno == errno.ENFILE:
        return "The host has no file descriptors left. Find what holds them, or raise fs.file-max"
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        f"No file descriptors are left: the limit is {limit}, and a request takes two. Raise it "
        "(`ulimit -n`, systemd's LimitNOFILE, Docker's `--ulimit nofile`), or lower "
        "max_queued_requests"
    )


shortage = Shortage()
"""One for the process, as its descriptors are."""
