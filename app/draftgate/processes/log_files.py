"""An engine's log file: where it goes, and what it says about progress and failure."""

import contextlib
import errno
import logging
import os
import re
import tempfile
import time
from itertools import takewhile
from pathlib import Path

from draftgate.errors import ConfigError
from draftgate.messages.failures import ECHOES

_log = logging.getLogger(__name__)

# These may pass. Any other error is a mistake in the path.
_OF_THE_HOST = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EACCES, errno.EPERM)
_KEPT_SECONDS = 14 * 24 * 3600
_PREFIX = "engine-"
_DECORATION = re.compile(
    r"\x1b\[[0-9;]*[A-Za-z]|\(\w+ pid=\d+\) |(DEBUG|INFO|WARNING|ERROR) [\d-]+ [\d:]+ \[[^]]*\] "
)
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)(?:: .*)?)")


def log_folder(configured: str | None) -> Path:
    """Create the folder, and clear it of old engine logs."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    folder = Path(configured or state / "draftgate")
    try:
        folder = folder.expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:
        if not configured:
            with contextlib.suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="draftgate-logs-"))
        elif getattr(error, "errno", None) not in _OF_THE_HOST:
            raise ConfigError(f"server.log_dir: {error}. Name a writable folder") from error
    for old in folder.glob(f"{_PREFIX}*.log"):
        try:
            if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
                old.unlink()
        except OSError:
            continue
    return folder


def new_log(folder: Path, model: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "_", model, flags=re.ASCII)[-60:]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    prefix = f"{_PREFIX}{stem}-{time.strftime('%Y%m%d-%H%M%S')}-"
    descriptor, path = tempfile.mkstemp(".log", prefix, folder)
    os.close(descriptor)
    return Path(path)


def new_log_if_possible(folder: Path, model: str) -> Path | None:
    try:
        return new_log(folder, model)
    except OSError as error:
        remedy = "Make room in log_dir, or make it writable"
        _log.warning("%s: this engine runs without a log file: %s. %s", model, error, remedy)
        return None


def open_log(log: Path) -> int:
    return os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def rotated(log: Path, limit: int, descriptor: int) -> int:
    """A full file becomes NAME.1.log, in place of the one before it."""
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_size >= limit:
            with contextlib.suppress(FileNotFoundError):
                log.replace(log.with_suffix(".1.log"))
            descriptor, full = open_log(log), descriptor
            os.close(full)
    return descriptor


def size(log: Path) -> int:
    try:
        return log.stat().st_size
    except OSError:
        return 0


def root_cause(log: Path, since: int) -> str | None:
    """The last exception after that offset that is not just the echo of another."""
    return cause_in(_tail(log, min(2**18, size(log) - since)))


def cause_in(lines: list[str]) -> str | None:
    # Once EngineCore is known to be dead, each open stream adds errors of its own.
    before = list(takewhile(lambda line: "EngineDeadError" not in line, lines))
    for line in reversed(before):
        if (match := _EXCEPTION.fullmatch(line)) and not ECHOES.search(line):
            return match[1][:600]
    return None


def plain_lines(output: bytes) -> list[str]:
    text = _DECORATION.sub("", output.decode(errors="replace"))
    return [line.strip() for line in text.splitlines() if line.strip()]


def _tail(log: Path, length: int) -> list[str]:
    try:
        with log.open("rb") as file:
            file.seek(max(0, size(log) - length))
            return plain_lines(file.read())
    except OSError:
        return []
