"""Taking records out of a file that servers may be writing to."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def locked(path: Path, flags: int) -> Iterator[BinaryIO]:
    """The file that is at `path` once the lock is had: the last holder may have replaced it."""
    while True:
        with os.fdopen(os.open(path, flags, 0o600), "r+b") as file:
            # A volume with no locks still takes a server's records.
            with contextlib.suppress(OSError) if flags & os.O_APPEND else contextlib.nullcontext():
                fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(file, path):
                yield file
                return


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def erase(path: Path, unwanted: Callable[[bytes], bool]) -> int:
    """Gives the number of lines that went. A kill leaves either the old file or the new one."""
    with contextlib.suppress(FileNotFoundError), locked(path := path.resolve(), os.O_RDWR) as file:
        with path.open("rb") as lines:
            doomed = {number for number, line in enumerate(lines) if unwanted(line)}
        if doomed:
            _rewrite(path, doomed, os.fstat(file.fileno()))
        return len(doomed)
    return 0


def _rewrite(path: Path, doomed: set[int], before: os.stat_result) -> None:
    # One name, so that what a killed run left behind is overwritten by the next.
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with path.open("rb") as lines, open(draft, "wb", opener=_private) as kept:
            kept.writelines(line for number, line in enumerate(lines) if number not in doomed)
            kept.flush()
            os.fsync(kept.fileno())
            is_empty = not kept.tell()
        if is_empty:
            path.unlink()
            return
        shutil.copystat(path, draft)  # Rotation goes by its time.
        with contextlib.suppress(PermissionError):
            os.chown(draft, before.st_uid, before.st_gid)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
