"""Fits an image that was made for root to another user, then becomes `draftgate serve`."""

import os
import sys
import tempfile
from pathlib import Path

import aiter_kernels

from draftgate.cli.main import COMMANDS

PID_FILE = Path(tempfile.gettempdir(), "draftgate.pid")


def drop_closed_path_entries() -> None:
    """A base image's PATH may name root's folders, where torch's search raises PermissionError."""
    entries = os.environ["PATH"].split(os.pathsep)
    os.environ["PATH"] = os.pathsep.join(entry for entry in entries if os.access(entry, os.X_OK))


def warn_of_closed_caches() -> None:
    """Only a warning: a read-only cache that already holds everything works."""
    for variable in ("XDG_CACHE_HOME", "HF_HOME"):
        folder = os.environ.get(variable, "")
        if os.access(folder, os.F_OK) and not os.access(folder, os.W_OK):
            print(
                f"warning: user {os.geteuid()} cannot write to {folder}, so downloads or "
                "compiling will fail. Mount a named volume there, run with "
                f"`--user $(id -u):$(id -g)`, or `chown -R {os.geteuid()}` the mounted folder",
                file=sys.stderr,
            )


def main(arguments: list[str]) -> None:
    drop_closed_path_entries()
    aiter_kernels.prepare()
    warn_of_closed_caches()
    PID_FILE.write_text(str(os.getpid()))
    if arguments[:1] == ["test-gpu"]:
        os.execvp("make", ["make", "-s", "-C", str(Path(__file__).parents[1]), *arguments])
    if not arguments or arguments[0] not in COMMANDS:
        arguments = ["serve", *arguments]
    os.execvp("draftgate", ["draftgate", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
