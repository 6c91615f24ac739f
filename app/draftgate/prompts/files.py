"""Splits a prompt file into records, however it was saved."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftgate.prompts.records import PROMPT_FIELDS, holds_prompt
from draftgate.prompts.sources import PARQUET, as_text, parquet_rows, read_bytes
from draftgate.prompts.values import field_name

Records = Iterator[tuple[str, Any]]
"""Each record with its place in the file."""

_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*(\{|"|\[\s*\{|\]\s*$))')
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1e]+|(?://|#)[^\n]*)*")
_HEADER_SEARCH_LINES = 20
_LOG_SEARCH_LINES = 200
_LEVEL = r"\b(DEBUG|INFO|WARN(ING)?|ERROR|CRITICAL)\b"
# vLLM's, uvicorn's, a timestamp and a level, or a line of an access log.
_LOG_LINE = re.compile(
    rf"(\x1b\[[\d;]*m)*(\(\w+ pid=\d+\)|{_LEVEL}(:  | \d\d-\d\d )"
    rf"|\[?[\d/-]*[ T]?\d\d:\d\d:\d\d.{{0,60}}({_LEVEL}| (GET|POST) /))"
    r'|.{0,80}"(GET|POST) /\S* HTTP/'
)
_END = "\0"  # The one character that a text cannot hold.


def read_records(path: Path, encoding: str | None, notes: list[str]) -> Records:
    """What the user should know about the file is added to `notes`."""
    if (data := read_bytes(path)).startswith(PARQUET):
        return parquet_rows(data)
    text = as_text(path, data, encoding, notes)
    # Copied from a chat or a README.
    if fenced := re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL):
        text = fenced[1]
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_records(text)
    if suffix in (".csv", ".tsv"):
        return _table_records(text)
    if _JSON_START.match(text):
        return _json_records(text)
    # A spreadsheet's "Unicode text" export is a table named .txt.
    first = text.partition("\n")[0]
    header = _find_header([first]) if "\t" in first or " " not in first else None
    if header and len(header[2]) > 1:
        return _table_records(text)
    return _line_records(text)


def _line_records(text: str) -> Records:
    first = [
        line for line in text.split("\n", _LOG_SEARCH_LINES)[:_LOG_SEARCH_LINES] if line.strip()
    ]
    if 2 * sum(bool(_LOG_LINE.match(line)) for line in first) > len(first):
        raise ValueError(
            "this is a server's log, and its lines are no prompts. Serve with --capture-dir to "
            "collect real ones. If the lines are meant as prompts, save them as JSONL"
        )
    lines = enumerate(text.split("\n"), 1)
    return ((f"line {number}", line.strip()) for number, line in lines if line.strip())


def _json_records(text: str) -> Records:
    """One document, one value a line, or indented values one after another."""
    decoder = json.JSONDecoder(strict=False)
    start, end, line = 0, 0, 1
    while True:
        gap = _BETWEEN_VALUES.match(text, end)
        assert gap is not None
        line += text.count("\n", start, gap.end())
        if (start := gap.end()) == len(text):
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(_json_fault(error, line)) from error
        if (items := _items(value)) is None:
            yield f"line {line}", value
        else:
            yield from ((f"item {number}", item) for number, item in enumerate(items, 1))


def _json_fault(error: Exception, line: int) -> str:
    cause = "too large or too deeply nested"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    return f"the JSON that starts on line {line} is not valid ({cause}). Mend or remove it"


def _items(value: Any) -> list[Any] | None:
    """The records in a list of them, bare or under a key such as `data`."""
    if isinstance(value, list):
        is_chat = value and isinstance(value[0], dict) and "role" in map(field_name, value[0])
        return None if is_chat else value
    if isinstance(value, dict) and not any(holds_prompt(key) for key in value):
        lists = [item for item in value.values() if isinstance(item, list)]
        if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]):
            return lists[0]
    if isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, list) and field_name(key) in ("prompts", "questions", "texts"):
                return item
    return None


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """The header's line, the delimiter and the column names. Titles may come before it."""
    found = []
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            if any(holds_prompt(cell) for cell in cells):
                found.append((index, delimiter, cells))
        if found and line.count('"') % 2:
            break  # What follows is inside a cell.
    # A title that reads "Prompts" is no header if a wider one follows.
    return max(found, key=lambda header: sum(map(bool, header[2])) > 1, default=None)


def _table_records(text: str) -> Records:
    csv.field_size_limit(2**31 - 1)
    lines = text.split("\n", _HEADER_SEARCH_LINES)
    if (header := _find_header(lines[:_HEADER_SEARCH_LINES])) is None:
        if text.strip():
            raise ValueError(
                f"no column is named {', '.join(PROMPT_FIELDS[:4])}. Add a header row, or give "
                "one prompt a line in a .txt file"
            )
        return
    index, delimiter, names = header
    body = io.StringIO("\n".join([*lines[index + 1 :], _END]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=len(names) > 1)
    line = index + 2
    for cells in reader:
        if cells == [_END]:
            return
        if cells and cells[-1].endswith(_END):
            raise ValueError(f"a quote on line {line} is never closed. Close it, or double it")
        if len(names) == 1:
            cells = [delimiter.join(cells)]
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(
                f"line {line} has {len(cells)} cells, but the header has {len(names)}. Put "
                f"quotes around a cell that holds {delimiter!r}"
            )
        if any(cell.strip() for cell in cells) and cells != names:
            yield f"line {line}", dict(zip(names, (cell.strip() for cell in cells), strict=False))
        line = index + 2 + reader.line_num
