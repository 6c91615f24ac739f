"""Reading text and YAML files the way people save them."""

import codecs
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from draftgate.errors import ConfigError

Place = tuple[str, ...]


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. Check the path") from error
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8") from error


@dataclass
class Document:
    path: Path | None = None
    data: dict[str, Any] = field(default_factory=dict)
    lines: dict[Place, int] = field(default_factory=dict)

    def locate(self, place: Place) -> str:
        """The file and line of a place, or of the nearest place above it, as a prefix."""
        for end in range(len(place), 0, -1):
            if line := self.lines.get(_folded(place[:end])):
                return f"{self.path}, line {line}: "
        return ""


def read_yaml(path: Path) -> Document:
    document = Document(path)
    loader = None
    try:
        loader = yaml.SafeLoader(read_text(path))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path} holds no settings. It should have a `models:` section")
        _index(root, (), document)
        document.data = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tabs = "\\t" in str(error.problem)
        remedy = "Indent with spaces, not tabs" if tabs else "Check the indentation and the quotes"
        raise ConfigError(f"{path}, line {line}: bad YAML: {error.problem}. {remedy}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: bad YAML: {str(error).splitlines()[0]}") from error
    return document


def _index(node: yaml.MappingNode, place: Place, document: Document) -> None:
    """Record each key's line, and refuse a repeat, which YAML would silently drop."""
    seen: dict[str, int] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.tag.endswith(":merge"):
            continue
        # A key is text as written: a model may be named `3.10` or `on`.
        key.tag = "tag:yaml.org,2002:str"
        line = key.start_mark.line + 1
        if key.value in seen:
            raise ConfigError(
                f"{document.path}, line {line}: '{key.value}' is already set on line "
                f"{seen[key.value]}. Remove one"
            )
        seen[key.value] = line
        document.lines[_folded((*place, key.value))] = line
        if isinstance(value, yaml.MappingNode):
            _index(value, (*place, key.value), document)


def _folded(place: Place) -> Place:
    return tuple(part.lower().replace("-", "_") for part in place)
