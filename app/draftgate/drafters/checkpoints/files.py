"""The bytes of a checkpoint's files, and the ways that reading them fails."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

# safetensors' own limit on a header. No config or index comes near it.
MAX_BYTES = 100_000_000

Cause = Literal["absent", "hub"]
"""vLLM will not find it here either; or the hub failed us, and may yet answer vLLM."""


class Unreadable(Exception):
    """A checkpoint cannot be inspected. The message gives the cause and the remedy."""

    def __init__(self, message: str, cause: Cause | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class Files(Protocol):
    def read(self, name: str, start: int = 0, size: int = MAX_BYTES) -> bytes | None:
        """Up to `size` bytes of a file, or None if there is no such file."""

    def weight_files(self) -> list[str]:
        """The safetensors files to try when there is no index."""


@dataclass(frozen=True)
class LocalFiles:
    path: Path

    def read(self, name: str, start: int = 0, size: int = MAX_BYTES) -> bytes | None:
        return read_file(self.path / name, start, size)

    def weight_files(self) -> list[str]:
        return sorted(file.name for file in self.path.glob("*.safetensors"))


def read_file(path: Path, start: int, size: int) -> bytes | None:
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            file.seek(start)
            return file.read(min(size, path.stat().st_size))
    except OSError as error:
        raise Unreadable(f"{path} cannot be read ({error.strerror}). Check its access.") from error
