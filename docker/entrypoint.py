"""Fits an image that was made for root to another user, then becomes `draftgate serve`."""

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

PID_FILE = Path(tempfile.gettempdir(), "draftgate.pid")
COMMANDS = ("serve", "check", "tune", "train", "verify", "recipes")


def drop_closed_path_entries() -> None:
    """A base image's PATH may name root's folders, where torch's search raises PermissionError."""
    entries = os.environ["PATH"].split(os.pathsep)
    os.environ["PATH"] = os.pathsep.join(entry for entry in entries if os.access(entry, os.X_OK))


def mirror_aiter() -> None:
    """AITER, ROCm's kernel library, builds inside its own package. Give it a writable twin.

    Left alone, it copies gigabytes of prebuilt kernels into the home folder. The twin is made
    anew at each start, because a build that was killed leaves a lock that blocks the next.
    """
    spec = importlib.util.find_spec("aiter")
    if spec is None or spec.origin is None or os.environ.get("AITER_JIT_DIR"):
        return
    original = Path(spec.origin).with_name("jit")
    if not original.is_dir() or os.access(original, os.W_OK):
        return
    twin = Path(tempfile.gettempdir(), "aiter-jit")
    shutil.rmtree(twin, ignore_errors=True)
    shutil.copytree(original, twin, copy_function=link_or_copy)
    os.environ["AITER_JIT_DIR"] = str(twin)
    os.environ.setdefault("FLYDSL_RUNTIME_CACHE_DIR", str(twin / "flydsl_cache"))


def link_or_copy(source: str, target: str) -> None:
    if source.endswith(".so"):
        Path(target).symlink_to(source)
    else:
        shutil.copyfile(source, target)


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
    mirror_aiter()
    warn_of_closed_caches()
    PID_FILE.write_text(str(os.getpid()))
    if not arguments or arguments[0] not in COMMANDS:
        arguments = ["serve", *arguments]
    os.execvp("draftgate", ["draftgate", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
