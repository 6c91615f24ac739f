"""A prompt file's text, or the rows of a Parquet file."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftgate.errors import ConfigError

PARQUET = b"PAR1"
_BYTES = re.compile(r"(^|: )\w*binary(_view)?\b(?!:)")
# With every encoding allowed, a short file is often taken for a rare one.
_IN_COMMON_USE = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (*range(1250, 1257), 874, 932, 949)),
    *("gb18030", "big5"),
)


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read the prompts in {path}: {reason}") from error
    if data.startswith(b"PK\x03\x04"):
        raise ConfigError(
            f"{path} is a spreadsheet or a zip archive: export the prompts as CSV or JSONL"
        )
    return data


def as_text(path: Path, data: bytes, chosen: str | None, notes: list[str]) -> str:
    import chardet  # slow to import

    encoding = (
        chosen
        or chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=_IN_COMMON_USE, compat_names=False
        )["encoding"]
    )
    name = codecs.lookup(encoding or "utf-8").name
    text = data.decode(name, "replace")
    if "\0" in text:
        raise ConfigError(
            f"{path} is not text: save the prompts as UTF-8 JSONL, CSV or lines, or give --encoding"
        )
    if not chosen and not name.startswith(("ascii", "utf-8")):
        notes.append(
            f"{path.name} is not UTF-8, and was read as {name.replace('cp125', 'Windows-125')}. "
            "If its text looks wrong, give --encoding."
        )
    if "\ufffd" in text:
        notes.append(f"{path.name} has characters that are damaged, or are not {name}.")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def parquet_rows(data: bytes) -> Iterator[tuple[str, Any]]:
    import pyarrow  # slow to import
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        # Images and sound.
        columns = [each.name for each in file.schema_arrow if not _BYTES.search(str(each.type))]
        rows = (
            row for batch in file.iter_batches(1024, columns=columns) for row in batch.to_pylist()
        )
        for number, row in enumerate(rows, 1):
            yield f"row {number}", {name: _as_json(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        raise ValueError(f"it is damaged Parquet ({error}). Download it again") from error


def _as_json(value: Any) -> Any:
    """A column's objects all have every key, with null where the original had none."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value if value is None or isinstance(value, str | int | float) else str(value)
