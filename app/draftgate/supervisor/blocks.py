"""Telling a start that the host blocked from one that the model or its drafter failed."""

import errno
import os

_DISK = "Make room, or make it writable. An engine writes to TMPDIR, /dev/shm and its caches"
_REMEDIES = {
    os.strerror(errno.ENOSPC): _DISK,
    os.strerror(errno.EDQUOT): _DISK,
    os.strerror(errno.EROFS): _DISK,
    "No usable temporary directory": _DISK,
    os.strerror(errno.EMFILE): "Raise the limit on open files: `ulimit -n`, or fs.file-max",
}
LAUNCH_REMEDY = "It needs a writable TMPDIR with room, and a few more processes and open files"


def remedy(cause: str) -> str | None:
    """If the cause is something that the host lacks."""
    return next((remedy for words, remedy in _REMEDIES.items() if words in cause), None)
