"""Reads and changes a folder of revisions. Every call blocks."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from draftgate.drafters.checkpoints.files import read_file
from draftgate.drafters.revisions.state import FORMAT_VERSION, State
from draftgate.errors import ConfigError
from draftgate.messages.updates import BASE

STATE = "state.json"
_INCOMING, _OUTGOING, _LOCK = ".incoming", ".outgoing", ".state.lock"
_MARK = ".published"
"""In a revision that `publish` made, its name."""
_NEWEST_KEPT, _SERVED_KEPT = 5, 3


class RevisionFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()

    def names(self) -> list[str]:
        """Of the subfolders that hold a checkpoint, or a part of one. The oldest first."""
        try:
            entries = [entry.name for entry in self.path.iterdir() if _has_checkpoint(entry)]
        except FileNotFoundError:
            return []
        named = (name for name in entries if name.isprintable() and name[0] != ".")
        return sorted((name for name in named if name != BASE), key=order)

    def own_names(self) -> list[str]:
        """Those that a trainer has published here. It deletes no other, and starts from none."""
        marks = {name: self.path / name / _MARK for name in self.names()}
        return [name for name, mark in marks.items() if read_file(mark, 0, 256) == name.encode()]

    def name_of(self, checkpoint: str) -> str | None:
        """If that checkpoint is one of the revisions."""
        path = Path(checkpoint).resolve()
        return path.name if path.parent == self.path.resolve() else None

    def published(self, name: str) -> float | None:
        with contextlib.suppress(OSError):
            return (self.path / name).stat().st_mtime
        return None

    def read(self) -> State | None:
        """None if there is none, or only a damaged one."""
        try:
            data = json.loads((self.path / STATE).read_bytes())
            version = data.get("format_version") if isinstance(data, dict) else None
            if not (isinstance(version, int) and version > FORMAT_VERSION):
                return State.model_validate(data)
        except (FileNotFoundError, ValueError, RecursionError):
            return None
        raise ConfigError(
            f"{self.path} has format version {version}, and this draftgate reads up to "
            f"{FORMAT_VERSION}. Upgrade draftgate, or name another folder"
        )

    def kept(self) -> Path | None:
        """The revision that a server starts with. None for its own checkpoint."""
        present = (*self.names(), BASE)
        name = next(each for each in (self.read() or State()).fallbacks if each in present)
        return None if name == BASE else self.path / name

    @contextlib.contextmanager
    def changing(self, otherwise: State | None = None) -> Iterator[State]:
        """The state, which is written back. `otherwise` stands in for one that is gone."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.read() or (otherwise or State()).model_copy(deep=True)
            yield state
            (draft := self.path / f".{STATE}").write_text(state.model_dump_json(indent=1), "utf-8")
            _sync(draft)
            draft.replace(self.path / STATE)

    def publish(self, head: Path) -> str:
        """Only one trainer at a time may call this."""
        shutil.rmtree(draft := self.path / _INCOMING, ignore_errors=True)
        draft.mkdir()
        for file in head.glob("[!.]*"):
            _sync(shutil.copyfile(file, draft / file.name))
        name = next_name(self.names(), time.time())
        (draft / _MARK).write_text(name, "utf-8")
        draft.rename(self.path / name)
        return name

    def prune(self, needed: Iterable[str | None]) -> list[str]:
        """The first stays, since a config may name it. Gives those that went."""
        shutil.rmtree(trash := self.path / _OUTGOING, ignore_errors=True)
        trash.mkdir()
        with self.changing() as state:  # So that none is selected meanwhile.
            names, in_use = (
                self.own_names(),
                (state.trying, *state.fallbacks[:_SERVED_KEPT], *needed),
            )
            old = [name for name in names[1:-_NEWEST_KEPT] if name not in in_use]
            for name in old:
                (self.path / name).rename(trash / name)
        shutil.rmtree(trash)
        return old


def _has_checkpoint(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return (folder / "config.json").exists() or any(folder.glob("*.safetensors"))
    return False


def order(name: str) -> tuple[list[str | int], str]:
    """With numbers by their value, so that 10 comes after 9."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def next_name(earlier: list[str], now: float) -> str:
    """The time, unless that would not sort last: a clock was wrong, or someone named one."""
    name = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    last = max(earlier, key=order, default="")
    if order(name) > order(last):
        return name
    counted = re.fullmatch(r"(.*\+)([0-9]+)", last)
    return f"{counted[1]}{int(counted[2]) + 1}" if counted else f"{last}+1"


def _sync(file: Path) -> None:
    with file.open("rb") as data:
        os.fsync(data.fileno())
