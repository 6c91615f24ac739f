"""One model's files of captured traffic, in a folder that other replicas may write to as well."""

import contextlib
import hashlib
import os
import re
import secrets
import time
from pathlib import Path

_FILES = 16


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
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        try:
            with os.fdopen(os.open(self._file, flags, 0o600), "ab") as file:
                file.write(line)
        except OSError:
            torn, self._file = self._file, None
            with contextlib.suppress(OSError):
                os.truncate(torn, size) if size else torn.unlink()
                self._file = torn
            raise

    def _next_file(self, room: int) -> Path:
        self.prepare()
        files = []
        for file in self._folder.iterdir():
            if self._ours.fullmatch(file.name):
                with contextlib.suppress(FileNotFoundError):
                    status = file.lstat()
                    files.append((status.st_mtime_ns, status.st_size, file))
        total = sum(size for _, size, _ in files)
        for _, size, file in sorted(files):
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
