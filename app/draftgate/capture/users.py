"""Keyed hashes of requests' `user`, by which their records can be found again."""

import contextlib
import hashlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

KEY_FILE = ".draftgate-user-key"


def hash_of(user: str, key: bytes) -> str:
    """It begins with the key's own mark, so that a lost key is not taken for an absent user."""
    text = user.encode(errors="surrogatepass")
    return f"{mark_of(key)}:{hmac.new(key, text, 'sha256').hexdigest()[:32]}"


def mark_of(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:8]


def read_key(folder: Path) -> bytes | None:
    try:
        return (folder / KEY_FILE).read_bytes().strip()
    except FileNotFoundError:
        return None


def own_key(folder: Path) -> bytes:
    """The first replica to need one makes it."""
    if key := read_key(folder):
        return key
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".draftgate-") as new:
        new.write(key := secrets.token_hex(32).encode())
        new.flush()
        try:
            with contextlib.suppress(FileExistsError):
                os.link(new.name, folder / KEY_FILE)
        except OSError:  # Some shared volumes have no links.
            with contextlib.suppress(FileExistsError), (folder / KEY_FILE).open("xb") as file:
                file.write(key)
    return read_key(folder) or key
