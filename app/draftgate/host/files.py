"""Telling whether a local file or folder has changed."""

# Unlike `Path`, `os.path` raises nothing for a text that is too long to be a path.
# ruff: noqa: PTH110, PTH113
import hashlib
import itertools
import json
import os
from contextlib import suppress
from pathlib import Path

Stamp = frozenset[tuple[str, str]]
"""Each file's name, and what stands for its content."""

SMALL = 2**25
# More are no part of a checkpoint: they are other checkpoints, or a mistaken path.
_MOST_INNER = 200
# No engine reads these from a folder, and they change while it serves.
_BYSTANDERS = (".md", ".log", ".jsonl", ".yaml", ".yml", ".pyc", ".lock", ".tmp", ".html")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_READ_WHOLE = 2**30
_SAMPLES, _MOST_TENSORS = 16, 512


def files_in(path: str) -> dict[str, Path]:
    """By relative name, those of a folder and of its subfolders. A file's own name is empty."""
    if os.path.isfile(path):
        return {"": Path(path)}
    found = {}
    with suppress(OSError, ValueError):
        inner = list(itertools.islice(Path(path).glob("*/*"), _MOST_INNER + 1))
        for file in (*Path(path).glob("*"), *(inner if len(inner) <= _MOST_INNER else ())):
            name = file.relative_to(path)
            is_hidden = any(part.startswith(".") for part in name.parts)
            if not is_hidden and file.suffix.lower() not in _BYSTANDERS and os.path.isfile(file):
                found[str(name)] = file
    return found


def stamp_of(path: str) -> Stamp | None:
    """None if there is no such file or folder."""
    if not os.path.exists(path):
        return None
    return frozenset((name, content_of(file)) for name, file in files_in(path).items())


def content_of(file: Path) -> str:
    """A small file is read, since Kubernetes rewrites all of a ConfigMap when one key changes."""
    try:
        if (status := file.stat()).st_size > SMALL:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        with file.open("rb") as data:
            return hashlib.sha256(data.read(status.st_size)).hexdigest()
    except OSError:
        return "unreadable"


def weights_in(folder: str) -> dict[str, str]:
    """For each file of weights, a digest of samples of it, which is the same on any host."""
    found = {}
    for file in Path(folder).glob("*.safetensors"):
        with suppress(OSError), file.open("rb") as data:
            size = file.stat().st_size
            samples = (os.pread(data.fileno(), 4096, size * at // 16) for at in range(16))
            found[str(file)] = hashlib.sha256(b"".join(samples) + b"%d" % size).hexdigest()[:16]
    return found


def digest_of_weights(path: str) -> str:
    """The same on any host. Beyond a gibibyte in all, it reads only samples of each file."""
    files = files_in(path).items()
    own = sorted((name, file) for name, file in files if "/" not in name and _shapes_weights(file))
    digest = hashlib.sha256()
    try:
        whole = sum(file.stat().st_size for _, file in own) <= _READ_WHOLE
        for name, file in own:
            with file.open("rb") as data:
                if whole or (size := file.stat().st_size) <= SMALL:
                    digest.update(name.encode() + hashlib.file_digest(data, "sha256").digest())
                    continue
                for at in _samples(data.fileno(), size):
                    digest.update(os.pread(data.fileno(), 1024, at))
    except OSError:
        return os.urandom(8).hex()
    return digest.hexdigest()[:16]


def _shapes_weights(file: Path) -> bool:
    return file.suffix in _WEIGHTS or file.name in ("config.json", "adapter_config.json")


def _samples(descriptor: int, size: int) -> list[int]:
    """Evenly spread, and in the middle of each tensor, since a fine-tune may change only one."""
    places = [size * at // _SAMPLES for at in range(_SAMPLES)]
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        header = int.from_bytes(os.pread(descriptor, 8, 0), "little")
        tensors = json.loads(os.pread(descriptor, min(header, SMALL), 8))
        spans = [each["data_offsets"] for name, each in tensors.items() if name != "__metadata__"]
        middles = sorted(8 + header + (first + end) // 2 for first, end in spans)
        places += middles[:: 1 + len(middles) // _MOST_TENSORS]
    return places
