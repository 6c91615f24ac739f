"""A checkpoint's config and tensor headers. Its code is never run, and its weights never read."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from draftgate.drafters.checkpoints.files import MAX_BYTES, Files, LocalFiles, Unreadable

_TEXT_SECTIONS = ("transformer_layer_config", "text_config", "llm_config", "language_config")
# transformers reads these under our names too.
_SYNONYMS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "max_position_embeddings": ("n_positions",),
}
# Words that a quantised or converted copy adds to its model's name.
_COPY_WORDS = re.compile(
    r"(nv|mx)?fp\d+|bf16|int\d|w\d+a\d+|(mlx)?\d+bit|awq|gptq|gguf|mlx|bnb|hf|quantized|dynamic"
    r"|block|static|quark|unsloth|autoround"
)
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Settings:
    """A section of a config. A value of the wrong type reads as absent."""

    values: Mapping[str, Any]

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def section(self, key: str) -> "Settings":
        value = self.get(key)
        return Settings(value if isinstance(value, dict) else {})

    def word(self, key: str) -> str:
        value = self.get(key)
        return value if isinstance(value, str) else ""

    def count(self, key: str) -> int | None:
        found = (self.get(name) for name in (key, *_SYNONYMS.get(key, ())))
        return next((value for value in found if type(value) is int and 0 <= value < 2**53), None)

    def integers(self, key: str) -> tuple[int, ...]:
        value = self.get(key)
        whole = isinstance(value, list) and all(type(item) is int for item in value)
        return tuple(value) if whole else ()


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_plain_matrix(self) -> bool:
        """Integer weights are packed, so their shape is not the matrix's."""
        return len(self.shape) == 2 and self.dtype.startswith(("BF16", "F8", "F16", "F32", "F64"))


class Checkpoint:
    def __init__(self, source: str, files: Files) -> None:
        self.source = source
        self._files = files
        self._parsed: dict[str, dict[str, Any] | None] = {}
        if (data := files.read("config.json")) is None:
            # vLLM has other formats, but none without a file.
            is_empty = isinstance(files, LocalFiles) and not any(files.path.glob("*"))
            message = f"{source} has no config.json. Name the folder that holds one."
            raise Unreadable(message, "absent" if is_empty else None)
        self.config = Settings(self._parse("config.json", data))
        self.is_plain_utf8 = json.detect_encoding(data) == "utf-8"

    @property
    def is_local(self) -> bool:
        return isinstance(self._files, LocalFiles)

    @property
    def text(self) -> Settings:
        """The language model's settings, wherever the config nests them."""
        outer = self.config.section("thinker_config")
        outer = outer if outer.values else self.config
        nested = (outer.section(key) for key in _TEXT_SECTIONS)
        return next((section for section in nested if section.values), outer)

    @property
    def architecture(self) -> str:
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    def settings_in(self, file: str) -> Settings:
        """Empty if there is no such file."""
        data = self._files.read(file)
        return Settings({} if data is None else self._parse(file, data))

    def card(self) -> str:
        return (self._files.read("README.md") or b"").decode("utf-8-sig", "replace")

    def count(self, key: str) -> int | None:
        value = self.text.count(key)
        return self.config.count(key) if value is None else value

    def find_tensor(self, wanted: Callable[[str], object]) -> Tensor | None:
        """A tensor whose name is `wanted`. Raises `Unreadable` unless its absence is certain."""
        return next(self.tensors(wanted), None)

    def tensors(self, wanted: Callable[[str], object] = bool) -> Iterator[Tensor]:
        for file in self._shards(wanted):
            header = Settings(self._header(file))
            for name in filter(wanted, header.values):
                entry = header.section(name)
                yield Tensor(name, entry.word("dtype"), entry.integers("shape"))

    def _shards(self, wanted: Callable[[str], object]) -> list[str]:
        if _INDEX not in self._parsed:
            data = self._files.read(_INDEX)
            self._parsed[_INDEX] = None if data is None else self._parse(_INDEX, data)
        index = Settings(self._parsed[_INDEX] or {}).section("weight_map").values
        index = {name: file for name, file in index.items() if _stays_inside(file)}
        if not index:
            return self._files.weight_files() or ["model.safetensors"]
        listed = [file for name, file in index.items() if wanted(name)]
        # An index can be stale. In a folder, the other shards' headers cost little.
        return list(dict.fromkeys([*listed, *(index.values() if self.is_local else ())]))

    def _header(self, file: str) -> dict[str, Any]:
        if (header := self._parsed.get(file)) is not None:
            return header
        prefix = self._files.read(file, 0, 8)
        if prefix is None:
            missing = file if self._parsed[_INDEX] else "safetensors weights"
            raise Unreadable(f"{self.source} has no {missing}.")
        size = int.from_bytes(prefix, "little")
        data = self._files.read(file, 8, size) if 0 < size < MAX_BYTES else None
        if data is None or len(data) < size:
            kind = "a Git LFS pointer" if prefix == b"version " else "cut short or damaged"
            raise Unreadable(f"{file} of {self.source} is {kind}. Download it again.")
        header = self._parsed[file] = self._parse(file, data)
        header.pop("__metadata__", None)  # The format's one entry that is no tensor.
        return header

    def _parse(self, name: str, data: bytes) -> dict[str, Any]:
        try:
            parsed = json.loads(data)
        except json.JSONDecodeError as error:
            fault = f"{error.msg}: line {error.lineno}, column {error.colno}"
        except (ValueError, RecursionError):
            fault = "it cannot be decoded"
        else:
            if isinstance(parsed, dict):
                return parsed
            fault = "it holds no object"
        raise Unreadable(
            f"{name} of {self.source} is broken JSON ({fault}). Mend it, or download it again."
        )


class CheckpointCache:
    """Opens one model's checkpoints, each once."""

    def __init__(self) -> None:
        self._opened: dict[str, Checkpoint | Unreadable] = {}

    def open(
        self,
        source: str,
        options: Mapping[str, Any],
        env: Mapping[str, str],
        revision: object = None,
        subfolder: str = "",
    ) -> Checkpoint:
        """`options` and `env` are the engine's, which say how the hub is reached."""
        access = (options.get("hf_token"), options.get("download_dir"), sorted(env.items()))
        key = repr((source, revision, subfolder, access))
        if key not in self._opened:
            try:
                files = _locate(source, options, env, revision, subfolder)
                self._opened[key] = Checkpoint(
                    f"{source}/{subfolder}" if subfolder else source, files
                )
            except Unreadable as failure:
                self._opened[key] = failure
        opened = self._opened[key]
        if isinstance(opened, Unreadable):
            raise opened
        return opened


def hub_id(source: str) -> str:
    """The repository that a folder of the hub's cache came from. Any other source as it is."""
    found = re.search(r"(?:^|/)models--([^/]+)/snapshots/[^/]+/?$", source)
    return found[1].replace("--", "/") if found else source


def base_name(source: str) -> str:
    words = re.split(r"[-_.\s]+", hub_id(source).rstrip("/").rpartition("/")[2].lower())
    return "-".join(word for word in words if not _COPY_WORDS.fullmatch(word))


def _locate(
    source: str,
    options: Mapping[str, Any],
    env: Mapping[str, str],
    revision: object,
    subfolder: str,
) -> Files:
    if subfolder and not _stays_inside(subfolder):
        raise Unreadable(f"'{subfolder}' is no subfolder of {source}. Give it as `model` instead.")
    path = Path(source)
    try:
        if path.is_dir():
            return LocalFiles(path / subfolder)
        if path.exists():
            raise Unreadable(f"{source} is a file, and only a checkpoint's folder can be checked.")
    except OSError as error:
        raise Unreadable(f"{source} cannot be read ({error.strerror}).") from error
    if "://" in source:
        raise Unreadable(f"{source} is remote storage. To check it, copy it to a folder.")
    if source.startswith(("/", ".")) or source.count("/") > 1:
        raise Unreadable(
            f"there is no folder {source}. Check the path, and that it is mounted.", "absent"
        )
    from draftgate.drafters.checkpoints.hub import Repository

    return Repository(source, str(revision) if revision else None, subfolder, options, env)


def _stays_inside(name: object) -> bool:
    if not isinstance(name, str) or not name.isprintable():
        return False
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts
