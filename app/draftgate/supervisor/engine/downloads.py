"""What an engine is downloading from the hub, of which vLLM's log says nothing."""

import contextlib
from collections.abc import Iterable
from pathlib import Path


def under_way(open_files: Iterable[Path]) -> str | None:
    """In words, from the unfinished files that it holds open in the hub's cache."""
    unfinished = (file for file in open_files if file.suffix == ".incomplete")
    stores = sorted({file.parent for file in unfinished if file.parent.name == "blobs"})
    parts = [f"{_repository(store)} ({_size(store) / 1e6:,.0f} MB so far)" for store in stores]
    return f"downloading {', '.join(parts)}" if parts else None


def _repository(store: Path) -> str:
    return store.parent.name.removeprefix("models--").replace("--", "/")


def _size(store: Path) -> int:
    total = 0
    for file in store.glob("*"):
        with contextlib.suppress(OSError):  # It is renamed as it completes.
            total += file.stat().st_size
    return total
