"""One model's files of captured traffic, in a folder that other replicas may write to as well."""

import contextlib
import hashlib
import os
import re
import secrets
import time
from pathlib import Path

from draftgate.capture.erasing import erase, locked
from draftgate.capture.records import head_of

_FILES = 16
_HEAD_BYTES = 512


class CaptureFiles:
    def __init__(self, folder: Path, model: str, max_bytes: int) -> None:
        self.file_bytes = max_bytes // _FILES
        """Where a file ends and the next begins."""
        self._folder, self._max_bytes = folder, max_bytes
        readable = re.sub(r"[^\w.-]+", "_", model, flags=re.ASCII)[-40:]
        self._stem = f"draftgate-{readable}-{hashlib.sha256(model.encode()).hexdigest()[:8]}"
        self._ours = re.compile(re.escape(self._stem) + r"-\d{8}T\d{6}Z-[0-9a-f]{8}\.jsonl")
        self._file: Path | None = None

    def prepare(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def append(self, line: bytes) -> None:
        # Opened for each line, since another replica may have deleted it as the oldest.
        size = _size(self._file) if self._file else 0
        if not self._file or not size or size + len(line) > self.file_bytes:
            self._file, size = self._next_file(max(self.file_bytes, len(line))), 0
        path, self._file = self._file, None  # After a failure, the next line begins a new file.
        with locked(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW) as file:
            size = os.fstat(file.fileno()).st_size
            try:
                rest = memoryview(line)
                while rest:
                    rest = rest[os.write(file.fileno(), rest) :]
            except OSError:
                with contextlib.suppress(OSError):
                    os.truncate(path, size) if size else path.unlink()
                    self._file = path
                raise
        self._file = path

    def take_over(self, earlier: "CaptureFiles") -> None:
        """After a rename, so that the limits of size and age still reach the earlier records."""
        for _, _, file in earlier._own_files() if earlier._folder == self._folder else ():
            with contextlib.suppress(FileNotFoundError), locked(file, os.O_RDWR):
                file.rename(file.with_name(self._stem + file.name.removeprefix(earlier._stem)))

    def expire(self, before: float) -> None:
        """Deletes older records. One in format 1 is as old as its file's last change."""

        def is_old(line: bytes) -> bool:
            head = head_of(line)
            return head is not None and head.time < before

        for changed, _, file in self._own_files():
            with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
                if is_old(first := lines.readline(_HEAD_BYTES)):
                    erase(file, is_old)
                elif not head_of(first) and changed / 1e9 < before:
                    file.unlink()

    def _own_files(self) -> list[tuple[int, int, Path]]:
        """The oldest first, each with its time and size."""
        files = []
        for file in self._folder.iterdir():
            if self._ours.fullmatch(file.name):
                with contextlib.suppress(FileNotFoundError):
                    status = file.lstat()
                    files.append((status.st_mtime_ns, status.st_size, file))
        return sorted(files)

    def _next_file(self, room: int) -> Path:
        self.prepare()
        files = self._own_files()
        total = sum(size for _, size, _ in files)
        for _, size, file in files:
            if total + room <= self._max_bytes:
                break
            file.unlink(missing_ok=True)
            total -= size
        fingerprint = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        return self._folder / f"{self._stem}-{fingerprint}-{secrets.token_hex(4)}.jsonl"


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0
