"""The keys: where they come from, and whose each is."""

import functools
import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from draftgate.config.fields import tenant_name
from draftgate.config.files import read_text
from draftgate.config.nodes import nodes_of
from draftgate.config.schema import Config
from draftgate.errors import ConfigError

API, ADMIN, PEER = "DRAFTGATE_API_KEY", "DRAFTGATE_ADMIN_KEY", "DRAFTGATE_PEER_KEY"
_COMMENT = re.compile(r"(^|\s)#.*")
_LIKE_A_KEY = re.compile(r"(?=(\D*\d){3})\S{20,}")

KeyTable = dict[bytes, str]
"""Each key's tenant, by the key's digest. A lookup's time then says nothing of any key."""


class Parsed(NamedTuple):
    keys: KeyTable
    problems: list[str]
    """One for each line that was left out. None quotes it."""


class KeyRing:
    def __init__(self, keys: KeyTable, file: Path | None = None) -> None:
        self.file = file
        self.is_required = False
        """Once true, it stays so: with no key left, nobody gets in."""
        self.tenants: set[str] = set()
        """All that have had a key since the start."""
        self.replace(keys)

    def replace(self, keys: KeyTable) -> None:
        self.keys, self.is_required = keys, self.is_required or bool(keys)
        # With no keys, all clients are one tenant, with an empty name.
        self.tenants.update(keys.values() if self.is_required else [""])

    def tenant_of(self, offered: Iterable[bytes]) -> str | None:
        found = (self.keys.get(hashlib.sha256(key).digest()) for key in offered)
        return next(filter(None, found), None)


class Keys(NamedTuple):
    api: KeyRing
    admin: KeyRing
    peer: bytes = b""
    """The digest of the secret that replicas share, or empty."""


def load_keys(flag_keys: Iterable[str], environ: Mapping[str, str]) -> Keys:
    peers = _ring(PEER, environ).keys
    if len(peers) > 1:
        raise ConfigError(f"{PEER} holds {len(peers)} keys. Keep one, the same on every server")
    return Keys(api_keys(flag_keys, environ), _ring(ADMIN, environ), next(iter(peers), b""))


def api_keys(flag_keys: Iterable[str], environ: Mapping[str, str]) -> KeyRing:
    """`--api-key` beats DRAFTGATE_API_KEY, which beats VLLM_API_KEY."""
    ring = KeyRing(given) if (given := plain_keys(flag_keys)) else _ring(API, environ)
    return ring if ring.keys else KeyRing(plain_keys([environ.get("VLLM_API_KEY", "")]))


def plain_keys(keys: Iterable[str]) -> KeyTable:
    """Those that are given as values, and so may hold any character."""
    digests = [_digest(key.strip()) for text in keys for key in text.splitlines() if key.strip()]
    return {digest: _label(digest) for digest in digests}


def read_key_file(path: Path) -> str:
    """A comment in another encoding must not hold up a revocation."""
    return read_text(path, errors="replace")


def parse_keys(text: str) -> Parsed:
    """Lines of `KEY [TENANT]`, with comments."""
    keys: KeyTable = {}
    problems, disputed = [], set()
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := _COMMENT.sub("", line).split()):
            continue
        digest = _digest(words[0])
        if words[1:] and len(words[0]) < len(words[1]) and _LIKE_A_KEY.fullmatch(words[1]):
            # Or the key would be logged as the name, and the name would let anyone in.
            problems.append(f"line {number} seems to have the name first. Put the key first")
            continue
        try:
            tenant = tenant_name(" ".join(words[1:])) if words[1:] else _label(digest)
        except ValueError as error:
            problems.append(f"line {number} is not `KEY [TENANT]`: {error}")
            continue
        if keys.setdefault(digest, tenant) != tenant:
            problems.append(
                f"line {number} gives an earlier line's key to another tenant. Keep one"
            )
            disputed.add(digest)
    return Parsed({key: tenant for key, tenant in keys.items() if key not in disputed}, problems)


def require_peer_key(keys: Keys, config: Config) -> None:
    spans_nodes = nodes_of(config) is not None
    if not keys.peer and (spans_nodes or config.server.failover_url):
        what, whom = (
            ("a model that spans nodes", "node") if spans_nodes else ("failover_url", "replica")
        )
        raise ConfigError(
            f"{what} needs {PEER}: one secret, the same on every {whom}. Make it with "
            "`openssl rand -hex 32`"
        )


def _ring(variable: str, environ: Mapping[str, str]) -> KeyRing:
    text, path = environ.get(variable, "").strip(), environ.get(f"{variable}_FILE")
    if text and path:
        raise ConfigError(f"{variable} and {variable}_FILE are both set. Unset one")
    if not path and "\n" not in text:
        return KeyRing(plain_keys([text]))
    keys, problems = parse_keys(read_key_file(Path(path)) if path else text)
    where = f"{variable}_FILE names {path}, which" if path else variable
    if problems:
        raise ConfigError(f"{path or variable}, {problems[0]}")
    if not keys:
        raise ConfigError(f"{where} is empty. Put the key in it")
    return KeyRing(keys, Path(path) if path else None)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


@functools.cache
def _label(digest: bytes) -> str:
    """The same on every replica. It is slow to make, since it is shown and a key may be weak."""
    return "key-" + hashlib.pbkdf2_hmac("sha256", digest, b"draftgate tenant", 4096).hex()[:12]
