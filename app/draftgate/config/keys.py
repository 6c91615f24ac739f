"""The API and admin keys: where they come from, and comparing them."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from draftgate.config.files import read_text
from draftgate.errors import ConfigError


class KeyRing:
    """Holds digests alone, so that a comparison takes the same time for any key."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._digests = [hashlib.sha256(key.encode(errors="replace")).digest() for key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def replace(self, other: "KeyRing") -> None:
        self._digests = other._digests

    def accepts(self, offered: bytes) -> bool:
        digest = hashlib.sha256(offered).digest()
        return sum(hmac.compare_digest(digest, known) for known in self._digests) > 0


@dataclass(frozen=True)
class Keys:
    api: KeyRing = field(default_factory=KeyRing)
    admin: KeyRing = field(default_factory=KeyRing)


def load_keys(flag_keys: Iterable[str], environ: Mapping[str, str]) -> Keys:
    """`--api-key` beats DRAFTGATE_API_KEY, which beats VLLM_API_KEY."""
    api = (
        _lines("\n".join(flag_keys))
        or _read("DRAFTGATE_API_KEY", environ)
        or _lines(environ.get("VLLM_API_KEY", ""))
    )
    return Keys(KeyRing(api), KeyRing(_read("DRAFTGATE_ADMIN_KEY", environ)))


def _read(variable: str, environ: Mapping[str, str]) -> list[str]:
    keys = _lines(environ.get(variable, ""))
    if not (path := environ.get(f"{variable}_FILE")):
        return keys
    if keys:
        raise ConfigError(f"{variable} and {variable}_FILE are both set. Unset one")
    if not (keys := _lines(read_text(Path(path)))):
        raise ConfigError(f"{variable}_FILE names {path}, which is empty. Put the key in it")
    return keys


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]
