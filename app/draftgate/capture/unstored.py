"""Counts, in a capture folder, the requests that were not kept because they said `store: false`."""

import os
from contextlib import suppress
from pathlib import Path

from draftgate.capture.erasing import locked

_FILE = ".draftgate-unstored"


def count_one(folder: Path) -> None:
    with locked(folder / _FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as file:
        so_far = _number(file.read(32))
        file.seek(0)
        file.write(b"%-20d\n" % (so_far + 1))


def notice(folder: Path) -> str:
    """Empty if there were none."""
    with suppress(OSError):
        if count := _number((folder / _FILE).read_bytes()):
            return (
                f'Capture left out requests that said "store": false, as coding agents\' do: '
                f"{count:,} so far. To keep those, serve with --capture-keep-unstored"
            )
    return ""


def _number(text: bytes) -> int:
    return int(text) if text.strip().isdigit() else 0
