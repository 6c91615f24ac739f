"""A child and all its descendants, none of which can outlive this process."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from draftgate.host.shortages import exhausted

# Leads the group and waits on a pipe that only we hold. However we end, SIGKILL included, the pipe
# closes. It is a process of its own because the child may be stopped or stuck by then.
_KEEPER = 'trap "" TERM INT HUP; echo; read _; rm -rf "$1"; kill -KILL 0'
# A socket's path may be 107 bytes long, and vLLM's names take 37 of them.
_LONGEST_TEMP_PATH = 45


class ProcessGroup:
    def __init__(self) -> None:
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
        self.folder = Path(tempfile.mkdtemp(prefix="draftgate-", dir=None if short else "/tmp"))
        """Private, and removed with the group."""
        self._lock: int | None = None
        try:
            self._lock_folder()
            self._keeper = subprocess.Popen(
                ["/bin/sh", "-c", _KEEPER, "draftgate-keeper", str(self.folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={"PATH": os.defpath},
                process_group=0,
            )
        except OSError:
            self._remove_folder()
            raise
        assert self._keeper.stdout
        with self._keeper.stdout as trap_is_set:
            trap_is_set.readline()
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, command: Sequence[str], env: Mapping[str, str], log: Path | int) -> None:
        """`log` is a file, or an open descriptor."""
        with log.open("ab") if isinstance(log, Path) else contextlib.nullcontext(log) as output:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                process_group=self._keeper.pid,
            )

    @property
    def exit_status(self) -> int | None:
        return self._child.poll() if self._child else None

    def mend_folder(self) -> bool:
        """Make the folder again if it was removed, and say whether it was."""
        if os.path.lexists(self.folder):
            return False
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True)
            self._lock_folder()
        return True

    def cpu_seconds(self) -> float:
        """Raises OSError when there is no descriptor to look with."""
        total = 0.0
        for member in self._members():
            with contextlib.suppress(psutil.Error):
                total += sum(member.cpu_times()[:4])
        return total

    def open_files(self) -> list[Path]:
        files = []
        with contextlib.suppress(OSError):
            for member in self._members():
                with contextlib.suppress(psutil.Error):
                    files += [Path(file.path) for file in member.open_files()]
        return files

    def stop(self, grace: float) -> None:
        """Blocks until all are gone: asked first, killed after `grace` seconds."""
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        self._wait(grace)
        self.kill()
        # A killed process holds its GPU memory until it is gone.
        self._wait(30)
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.wait()
        if self._child:
            # It looks dead while its last threads are still ending.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(10)
        self._remove_folder()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _lock_folder(self) -> None:
        """systemd-tmpfiles leaves a locked folder alone."""
        self._unlock_folder()
        self._lock = os.open(self.folder, os.O_RDONLY)
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _unlock_folder(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _remove_folder(self) -> None:
        self._unlock_folder()
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()  # This needs no descriptor.

    def _signal(self, number: signal.Signals) -> None:
        # Until the keeper is reaped, no other group can have its id.
        if self._keeper.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._keeper.pid, number)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)

    def _is_alive(self) -> bool:
        try:
            return bool(self._members())
        except OSError:
            return self._child is not None and self._child.poll() is None

    def _members(self) -> list[psutil.Process]:
        members = []
        for pid in psutil.pids():
            try:
                if pid != self._keeper.pid and os.getpgid(pid) == self._keeper.pid:
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE:
                        members.append(process)
            except (OSError, psutil.Error) as error:
                if exhausted(error):
                    raise
        return members
