"""Notes in a capture folder of the heads that were trained on it, and on whose requests."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from draftgate.capture.records import Owner

_FOLDER = ".draftgate-trained"


class Use(msgspec.Struct):
    """A stored format."""

    head: str
    start: str | None
    """The head that it continues."""
    owners: list[Owner]
    format_version: Literal[1] = 1


def note_use(folder: Path, use: Use) -> None:
    (notes := folder / _FOLDER).mkdir(mode=0o700, exist_ok=True)
    name = hashlib.sha256(use.head.encode(errors="surrogateescape")).hexdigest()[:16]
    # A folder may be used again, for another head or in every round. Only news is added.
    earlier = [each for each in _read(notes / name) if each.start == use.start]
    known = {owner for each in earlier for owner in each.owners}
    if (owners := [owner for owner in use.owners if owner not in known]) or not earlier:
        with (notes / name).open("ab") as file:
            file.write(msgspec.json.encode(Use(use.head, use.start, owners)) + b"\n")


def _read(file: Path) -> list[Use]:
    uses = []
    with contextlib.suppress(FileNotFoundError):
        for line in file.read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                uses.append(msgspec.json.decode(line, type=Use))
    return uses


def heads_trained_on(folder: Path, matches: Callable[[Owner], bool]) -> list[str]:
    """With those that continue one of them."""
    uses = [use for file in sorted(folder.glob(f"{_FOLDER}/*")) for use in _read(file)]
    heads = list(dict.fromkeys(use.head for use in uses if any(map(matches, use.owners))))
    for head in heads:
        heads += {use.head for use in uses if use.start == head} - set(heads)
    return heads
