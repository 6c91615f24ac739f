"""Copies of the local files that an engine loaded, so that a restart or a way back loads the same.

Each is an archive with no name on disk: no tidy-up finds it, and it goes with the process.
"""

import logging
import shutil
import tarfile
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from draftgate.host.files import SMALL, Stamp, content_of, files_in, stamp_of

log = logging.getLogger(__name__)

_SHARE_OF_FREE_SPACE = 0.25


class Copy:
    def __init__(self, path: str, room: float) -> None:
        """If not all fits in `room` bytes, it only links to the large files."""
        files = files_in(path)
        sizes = {name: file.stat().st_size for name, file in files.items()}
        is_whole = sum(sizes.values()) <= room
        self._linked = {
            n: f.absolute() for n, f in files.items() if sizes[n] > SMALL and not is_whole
        }
        self.size = sum(size for name, size in sizes.items() if name not in self._linked)
        if self.size > room:
            raise OSError("max_rollback_bytes or TMPDIR has no room for it")
        # vLLM reads some things from a checkpoint's name.
        self._name = Path(path).resolve().name
        self._contents = {name: content_of(file) for name, file in self._linked.items()}
        self._archive = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._archive.close)
        with tarfile.TarFile(fileobj=self._archive, mode="w", copybufsize=2**20) as archive:
            for name in sizes.keys() - self._linked.keys():
                entry = tarfile.TarInfo(str(Path(self._name, name)))
                entry.size = sizes[name]
                with files[name].open("rb") as data:
                    archive.addfile(entry, data)

    def is_usable(self) -> bool:
        return all(content_of(file) == self._contents[name] for name, file in self._linked.items())

    def unpack(self, folder: Path) -> str:
        """Gives the path that stands for the original."""
        self._archive.seek(0)
        with tarfile.TarFile(fileobj=self._archive, copybufsize=2**20) as archive:
            archive.extractall(folder, filter="data")
        for name, file in self._linked.items():
            (link := folder / self._name / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        return str(folder / self._name)


@dataclass(frozen=True)
class LocalFile:
    """Or a folder."""

    stamp: Stamp | None
    copy: Copy | None = None


def choose(
    paths: list[str], loaded: Mapping[str, LocalFile], *, afresh: bool
) -> tuple[dict[str, LocalFile], dict[str, Copy]]:
    """What the next engine gets of each path, and the copies that it needs for that."""
    files, needed = {} if afresh else dict(loaded), {}
    for path in paths:
        now, before = stamp_of(path), loaded.get(path)
        if before and before.stamp == now:
            files[path] = before
        elif before and not afresh and before.copy and before.copy.is_usable():
            needed[path] = before.copy
        else:
            files[path] = LocalFile(now)
    return files, needed


def with_copies(files: Mapping[str, LocalFile], limit: int) -> dict[str, LocalFile]:
    """The smallest first: a head or an adapter is replaced far more often than a target."""
    files = dict(files)
    room: float = limit - sum(each.copy.size for each in files.values() if each.copy)
    wanted = [path for path, each in files.items() if each.stamp and not each.copy]
    for path in sorted(wanted, key=_size) if limit else ():
        try:
            free = shutil.disk_usage(tempfile.gettempdir()).free
            copy = Copy(path, min(room, free * _SHARE_OF_FREE_SPACE))
        except (OSError, tarfile.TarError) as error:
            log.warning("No copy of %s is kept to go back to: %s", path, error)
            continue
        if stamp_of(path) == files[path].stamp:
            files[path], room = LocalFile(files[path].stamp, copy), room - copy.size
    return files


def _size(path: str) -> int:
    try:
        return sum(file.stat().st_size for file in files_in(path).values())
    except OSError:
        return 0
