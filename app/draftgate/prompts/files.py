"""Splits a prompt file into records, however it was saved. Faults are raised as ValueError."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftgate.prompts.records import PROMPT_FIELDS, holds_prompt
from draftgate.prompts.values import field_name, is_chat, objects

Records = Iterator[tuple[str, Any]]
"""Each record with its place in the file."""

# With every encoding allowed, a short file is often taken for a rare one.
_IN_COMMON_USE = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "big5"),
    *("gb18030", *(f"cp{page}" for page in (*range(1250, 1257), 874, 932, 949))),
)
_BYTES = re.compile(r"(^|: )\w*binary(_view)?\b(?!:)")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*(\{|"|\[\s*\{|\]\s*$))')
_BEFORE_A_VALUE = re.compile(r"(?:[\s,\ufeff\x1e]+|(?://|#)[^\n]*)*+(?=.)")
_HEADER_SEARCH_LINES, _LOG_SEARCH_LINES = 20, 200
_LEVEL = r"\b(DEBUG|INFO|WARN(ING)?|ERROR|CRITICAL)\b"
# vLLM's, uvicorn's, a timestamp and a level, or a line of an access log.
_LOG_LINE = re.compile(
    rf"(\x1b\[[\d;]*m)*(\(\w+ pid=\d+\)|{_LEVEL}(:  | \d\d-\d\d )"
    rf"|\[?[\d/-]*[ T]?\d\d:\d\d:\d\d.{{0,60}}({_LEVEL}| (GET|POST) /))"
    r'|.{0,80}"(GET|POST) /\S* HTTP/'
)
_END = "\0"  # The one character that a text cannot hold.


def read_records(path: Path, encoding: str | None, notes: list[str]) -> tuple[str, Records]:
    """With the format's name. What the user should know about the file is added to `notes`."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or f"cannot read it ({error}). Fetch it again"
        raise ValueError(reason) from error
    if data.startswith(b"PK\x03\x04"):
        raise ValueError("it is a spreadsheet or a zip archive: export the prompts as CSV or JSONL")
    if data.startswith(b"PAR1"):
        return "Parquet", _parquet_records(data)
    text = _text(path.name, data, encoding, notes)
    # Copied from a chat or a README.
    if fenced := re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL):
        text = fenced[1]
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv") and text.strip():
        return suffix[1:].upper(), _table_records(text)
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return "JSON", _json_records(text)
    # A spreadsheet's "Unicode text" export is a table named .txt.
    first = text.partition("\n")[0]
    if ("\t" in first or " " not in first) and len(_find_header([first])[2]) > 1:
        return "a table", _table_records(text)
    return "one prompt a line", _line_records(text)


def _text(file: str, data: bytes, chosen: str | None, notes: list[str]) -> str:
    from chardet import detect  # slow to import

    among: dict[str, Any] = {"include_encodings": _IN_COMMON_USE, "compat_names": False}
    found = chosen or detect(data, max_bytes=len(data) + 1, **among)["encoding"]
    name = codecs.lookup(found or "utf-8").name
    text = io.TextIOWrapper(io.BytesIO(data), name, "replace").read()
    if _END in text:
        raise ValueError("it is not text: save it as UTF-8 JSONL, CSV or lines, or give --encoding")
    if not chosen and not name.startswith(("ascii", "utf-8")):
        known_as = name.replace("cp125", "Windows-125")
        notes.append(f"{file} was read as {known_as}. If its text looks wrong, give --encoding.")
    if "\ufffd" in text:
        notes.append(f"{file} has characters that are damaged, or are not {name}.")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _line_records(text: str) -> Records:
    lines = text.split("\n")
    first = [line for line in lines[:_LOG_SEARCH_LINES] if line.strip()]
    if 2 * sum(bool(_LOG_LINE.match(line)) for line in first) > len(first):
        raise ValueError(
            "this is a server's log, and its lines are no prompts. Serve with --capture-dir to "
            "collect real ones. If the lines are meant as prompts, save them as JSONL"
        )
    return ((f"line {n}", line.strip()) for n, line in enumerate(lines, 1) if line.strip())


def _json_records(text: str) -> Records:
    """One document, one value a line, or indented values one after another."""
    decoder = json.JSONDecoder(strict=False)
    start, end, line = 0, 0, 1
    while gap := _BEFORE_A_VALUE.match(text, end):
        line += text.count("\n", start, gap.end())
        try:
            value, end = decoder.raw_decode(text, start := gap.end())
        except (ValueError, RecursionError) as error:
            cause = error if isinstance(error, ValueError) else "too deeply nested"
            message = f"the JSON that starts on line {line} is not valid ({cause})"
            raise ValueError(f"{message}. Mend or remove it") from error
        if isinstance(items := _unwrapped(value), list) and not is_chat(items):
            yield from ((f"item {number}", item) for number, item in enumerate(items, 1))
        else:
            yield f"line {line}", value


def _unwrapped(value: Any) -> Any:
    """A list of records may be under a key such as `data`."""
    fields = value if isinstance(value, dict) else {}
    lists = {field_name(key): item for key, item in fields.items() if isinstance(item, list)}
    is_alone = len(lists) == 1 and not any(map(holds_prompt, fields))
    for name, items in lists.items():
        are_records = (items or name == "data") and objects(items) == items
        if name in ("prompts", "questions", "texts") or (is_alone and are_records):
            return items
    return value


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line, the delimiter and the column names, if any. Titles may come before it."""
    csv.field_size_limit(2**31 - 1)
    found = []
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(map(holds_prompt, cells)):
                found.append((index, delimiter, cells))
        if found and line.count('"') % 2:
            break  # What follows is inside a cell.
    # A title that reads "Prompts" is no header if a wider one follows.
    return max(found, key=lambda header: sum(map(bool, header[2])) > 1, default=(0, "", []))


def _table_records(text: str) -> Records:
    lines = text.split("\n", _HEADER_SEARCH_LINES)
    index, delimiter, names = _find_header(lines[:_HEADER_SEARCH_LINES])
    if not names:
        remedy = "Add a header row, or give one prompt a line in a .txt file"
        raise ValueError(f"no column is named {', '.join(PROMPT_FIELDS[:4])}. {remedy}")
    if twice := next((n for n in names if holds_prompt(n) and names.count(n) > 1), None):
        raise ValueError(f"two columns are named {twice!r}. Rename or remove one")
    body = "\n".join([*lines[index + 1 :], _END])
    # Text after a closing quote shows that quotes are plain text, as they are in many TSV files.
    stray = re.search(rf'(?m)(^|[{delimiter}])("[^"\n{delimiter}]+") *[^"\s{delimiter}]', body)
    if stray and delimiter != "\t":
        raise ValueError(f"text follows {stray[2]:.60}. Quote the whole cell, doubling its quotes")
    how: dict[str, Any] = {"quotechar": None if stray else '"', "skipinitialspace": len(names) > 1}
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, **how)
    line = index + 2
    while (cells := next(reader)) != [_END]:
        if cells and cells[-1].endswith(_END):
            raise ValueError(f"a quote on line {line} is never closed. Close it, or double it")
        if len(names) == 1:
            cells = [delimiter.join(cells)]
        if any(cell.strip() for cell in cells[len(names) :]):
            fault = f"line {line} has {len(cells)} cells, but the header has {len(names)}"
            raise ValueError(f"{fault}. Put quotes around a cell that holds {delimiter!r}")
        if any(cell.strip() for cell in cells) and cells != names:
            yield f"line {line}", dict(zip(names, map(str.strip, cells), strict=False))
        line = index + 2 + reader.line_num


def _parquet_records(data: bytes) -> Records:
    import pyarrow.parquet  # slow to import

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        # Images and sound.
        columns = [each.name for each in file.schema_arrow if not _BYTES.search(str(each.type))]
        batches = file.iter_batches(1024, columns=columns)
        for number, row in enumerate((row for one in batches for row in one.to_pylist()), 1):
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
