"""Reading text and YAML files the way people save them."""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from draftgate.config.fields import snake
from draftgate.config.flags.names import all_options, meaning
from draftgate.config.flags.parse import OWN_OPTIONS, takes_text
from draftgate.config.vllm.facts import known
from draftgate.errors import ConfigError

Place = tuple[str, ...]
MAX_ALIASED = 1_000_000
"""Characters that a file's aliases may add to it."""
_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads `010` as 8 and `12:30` as 750.
_NEVER_MEANT = re.compile(r"[-+]?0[0-9_]+|.*:.*")


def is_text(place: Place) -> bool:
    keys = [snake(key) for key in place]
    if keys[0] == "tenants":
        return keys[2:] == ["models"]
    if keys[0] == "models":
        keys = keys[2:] or ["model"]
        keys = ["drafter", *keys[2:]] if keys[0] == "drafters" else keys
    if keys[-2:-1] == ["env"]:
        return True
    *sections, key = [*keys[:-1], *keys[-1].split(".")]
    if sections in (["engine"], ["drafter", "engine"]):
        # An option that only a newer vLLM knows gets its value as it would on a command line.
        return takes_text(name := meaning(key).name) or name not in all_options()
    if sections in (["drafter"], ["speculative_config"]):
        return any(key in facts.keys and facts.keys[key].type == "text" for facts in known())
    key = key if sections else meaning(key, OWN_OPTIONS).name
    return sections in ([], ["server"], ["capture"]) and takes_text(key)


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. Check the path") from error
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if utf16 else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8") from error


@dataclass
class Document:
    path: Path | None = None
    data: dict[str, Any] = field(default_factory=dict)
    lines: dict[Place, int] = field(default_factory=dict)

    def has(self, place: Place) -> bool:
        return _folded(place) in self.lines

    def locate(self, place: Place) -> str:
        """The file and line of a place, or of the nearest place above it, as a prefix."""
        for end in range(len(place), 0, -1):
            if line := self.lines.get(_folded(place[:end])):
                return f"{self.path}, line {line}: "
        return ""


def read_yaml(path: Path, is_text: Callable[[Place], bool]) -> Document:
    """`is_text` says where a value stays as it was typed."""
    document = Document(path)
    loader = None
    try:
        loader = yaml.SafeLoader(read_text(path))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path} holds no settings. It should have a `models:` section")
        _limit_aliases(root, path)
        # As in Compose, such a key only holds anchors.
        root.value = [(k, v) for k, v in root.value if not str(k.value).lower().startswith("x-")]
        _index(root, (), document)
        root = _as_typed(root, (), is_text, loader)
        document.data = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tabs = "\\t" in str(error.problem)
        remedy = "Indent with spaces, not tabs" if tabs else "Check the indentation and the quotes"
        raise ConfigError(f"{path}, line {line}: bad YAML: {error.problem}. {remedy}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: bad YAML: {str(error).splitlines()[0]}") from error
    return document


def _limit_aliases(root: yaml.Node, path: Path) -> None:
    sizes: dict[yaml.Node, float] = {}
    added = 0.0

    def size(node: yaml.Node) -> float:
        nonlocal added
        if node in sizes:
            if (added := added + sizes[node]) > MAX_ALIASED:
                raise ConfigError(
                    f"{path}, line {node.start_mark.line + 1}: the aliases expand to more than "
                    f"{MAX_ALIASED:,} characters, the limit. Nest fewer of them"
                )
        elif isinstance(node, yaml.ScalarNode):
            sizes[node] = 1 + len(node.value)
        else:
            sizes[node] = float("inf")  # For an alias of itself.
            is_mapping = isinstance(node, yaml.MappingNode)
            parts = [part for pair in node.value for part in pair] if is_mapping else node.value
            sizes[node] = 10 + sum(map(size, parts))
        return sizes[node]

    size(root)


def _as_typed(
    node: yaml.Node, place: Place, is_text: Callable[[Place], bool], loader: yaml.SafeLoader
) -> yaml.Node:
    """A copy, since an alias may put one node where text is wanted and where a number is."""
    value: Any = node.value
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        value = [(k, _as_typed(v, (*place, str(k.value)), is_text, loader)) for k, v in node.value]
    elif isinstance(node, yaml.SequenceNode):
        value = [_as_typed(item, place, is_text, loader) for item in value]
    elif _is_misread(node, place, is_text):
        return yaml.ScalarNode(f"{_TAG}str", value, node.start_mark)
    return type(node)(node.tag, value, node.start_mark, node.end_mark)


def _is_misread(scalar: yaml.Node, place: Place, is_text: Callable[[Place], bool]) -> bool:
    kind = scalar.tag.removeprefix(_TAG)
    if kind in ("int", "float"):
        return is_text(place) or bool(_NEVER_MEANT.fullmatch(scalar.value))
    return kind == "timestamp"


def _index(node: yaml.MappingNode, place: Place, document: Document) -> None:
    """Record each key's line, and refuse a repeat, which YAML would silently drop."""
    seen: dict[str, int] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            continue
        if key.tag.endswith(":merge"):
            for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if isinstance(merged, yaml.MappingNode):
                    _index(merged, place, document)
            continue
        # A key is text as written: a model may be named `3.10` or `on`.
        key.tag = f"{_TAG}str"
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
