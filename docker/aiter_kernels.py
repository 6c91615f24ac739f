"""Keeps the kernels that AITER, ROCm's kernel library, builds at run time.

It builds inside its own package, under locks that a killed build leaves behind. So each container
builds in a twin of its own, and only finished kernels go to the cache, which pods may share.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

_BUILT_AGAINST = re.compile(r"(amd[-_])?aiter|flydsl|torch|vllm", re.IGNORECASE)
_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_LOOK_SECONDS = 5

Stamps = dict[Path, tuple[int, int]]


@dataclass(frozen=True)
class Workshop:
    """A folder in which AITER builds, and its counterpart in the cache."""

    folder: Path
    kept: Path
    kernels: tuple[str, ...]

    def stamps(self) -> Stamps:
        found = {}
        for name in self._names(self.folder):
            with contextlib.suppress(OSError):
                status = (self.folder / name).stat()
                found[name] = status.st_size, status.st_mtime_ns
        return found

    def restore(self) -> None:
        for name in self._names(self.kept):
            if not os.path.lexists(self.folder / name):
                _copy_whole(self.kept / name, self.folder / name)

    def _names(self, root: Path) -> Iterator[Path]:
        for pattern in self.kernels:
            for file in root.glob(pattern):
                if file.is_file() and not file.name.endswith(("lock", ".tmp")):
                    yield file.relative_to(root)


def prepare() -> None:
    """Call it in the process that will become the server."""
    spec = importlib.util.find_spec("aiter")
    if spec is None or spec.origin is None or os.environ.get("AITER_JIT_DIR"):
        return
    if not (original := Path(spec.origin).with_name("jit")).is_dir():
        return
    # Left alone, it would copy gigabytes of prebuilt kernels into the home folder.
    twin = Path(tempfile.gettempdir(), "aiter-jit")
    shutil.rmtree(twin, ignore_errors=True)
    shutil.copytree(original, twin, copy_function=_link_or_copy)
    os.environ["AITER_JIT_DIR"] = str(twin)
    os.environ.setdefault("FLYDSL_RUNTIME_CACHE_DIR", str(twin / "flydsl_cache"))
    kept = Path(os.environ.get("XDG_CACHE_HOME", "/cache"), "aiter", _version())
    workshops = [Workshop(twin, kept / "jit", ("*.so", "flydsl_cache/**/*"))]
    if "AITER_ROOT_DIR" not in os.environ:  # Where its C++ templates are built.
        workshops.append(Workshop(Path.home() / ".aiter", kept / "templates", ("build/*/lib.so",)))
    for workshop in workshops:
        workshop.restore()
    known, server = [workshop.stamps() for workshop in workshops], os.getpid()
    if not os.fork():
        try:
            _keep_new_kernels(workshops, known, server)
        finally:
            os._exit(0)


def _version() -> str:
    """A kernel suits only the libraries and the kind of GPU that it was built for."""
    packages = {d.name: d.version for d in metadata.distributions() if d.name}
    parts = {name: v for name, v in packages.items() if _BUILT_AGAINST.fullmatch(name)}
    gpus = set()
    for node in _TOPOLOGY.glob("*/properties"):
        with contextlib.suppress(OSError):  # A container may not read other containers' GPUs.
            gpus.update(re.findall(r"gfx_target_version (\d+)", node.read_text()))
    identity = sorted(parts.items()), sorted(gpus), os.environ.get("GPU_ARCHS")
    own = next((version for name, version in parts.items() if "aiter" in name), "unversioned")
    return f"{own}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"


def _keep_new_kernels(workshops: list[Workshop], known: list[Stamps], server: int) -> None:
    """A file is finished once it has not changed between two looks."""
    earlier = known
    while os.getppid() == server:
        time.sleep(_LOOK_SECONDS)
        now = [workshop.stamps() for workshop in workshops]
        for workshop, done, before, stamps in zip(workshops, known, earlier, now, strict=True):
            for name, fingerprint in stamps.items():
                if fingerprint[0] and fingerprint == before.get(name) != done.get(name):
                    _copy_whole(workshop.folder / name, workshop.kept / name)
                    done[name] = fingerprint
        earlier = now


def _copy_whole(source: Path, target: Path) -> None:
    """Another pod never sees a part of it. A failure costs only a build."""
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, draft)
        draft.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        print(f"warning: AITER will have to build {source.name} again: {error}", file=sys.stderr)


def _link_or_copy(source: str, target: str) -> None:
    if source.endswith(".so"):
        Path(target).symlink_to(source)
    else:
        shutil.copyfile(source, target)
