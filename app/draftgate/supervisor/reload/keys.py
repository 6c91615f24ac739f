"""Following the keys apart from the config, so that one can be revoked whatever else is wrong."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable

from draftgate.config.keys import KeyRing, Keys, Parsed, api_keys, parse_keys, read_key_file
from draftgate.config.schema import Config
from draftgate.errors import ConfigError

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_GRACE_SECONDS = 10


class KeySources:
    def __init__(self, keys: Keys, config: Callable[[], Config]) -> None:
        self._api, self._config = keys.api, config
        self.files = [
            KeyFile(ring, self.warn_of_keyless) for ring in (keys.api, keys.admin) if ring.file
        ]

    async def follow_files(self) -> None:
        await asyncio.gather(*(file.follow() for file in self.files))

    async def read_files(self) -> None:
        for file in self.files:
            await file.look(at_once=True)

    def take(self, written: tuple[str, ...]) -> None:
        """`written` are those of a flat config's `api_key`, or of the flag. Raises ConfigError."""
        self.require_a_guard(written)
        if not self._api.file:
            self._api.replace(api_keys(written, os.environ).keys)

    def require_a_guard(self, written: tuple[str, ...]) -> None:
        if self._api.file and not written:
            return
        ring = api_keys(written, os.environ)
        if self._api.file or ring.file:
            raise ConfigError("only a restart goes between `api_key` and a key file. Keep to one")
        if self._api.is_required and not ring.keys:
            raise ConfigError(
                "the file has no `api_key` any more, and a reload never opens the server. Put one "
                "in, or restart the server to serve with no key"
            )

    def warnings(self, config: Config) -> list[str]:
        keyless = sorted(config.tenants.keys() - self._api.keys.values())
        return [
            f"No key has the name '{name}', so tenants.{name} applies to nobody" for name in keyless
        ]

    def warn_of_keyless(self) -> None:
        for warning in self.warnings(self._config()):
            log.warning("%s", warning)


class KeyFile:
    def __init__(self, ring: KeyRing, changed: Callable[[], None]) -> None:
        assert ring.file
        self._ring, self._file, self._changed = ring, ring.file, changed
        self._seen: Parsed | None = None
        self._said: list[str] = []
        self._blank_since: float | None = None

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self.look(at_once=False)

    async def look(self, *, at_once: bool) -> None:
        """Unless told to, it takes a file only once that has stopped changing."""
        before, self._seen = self._seen, await asyncio.to_thread(self._read)
        if not (found := self._seen) or not (at_once or found == before):
            return
        if found.keys != self._ring.keys:
            self._ring.replace(found.keys)
            log.info("%s has changed. Keys in force: %d", self._file, len(found.keys))
            self._changed()
        for problem in found.problems if found.problems != self._said else ():
            log.error("%s: %s", self._file, problem)
        self._said = found.problems

    def _read(self) -> Parsed | None:
        """None while it is briefly empty or missing."""
        try:
            text = read_key_file(self._file)
        except ConfigError as error:
            with contextlib.suppress(OSError):
                if self._file.exists():
                    return Parsed(self._ring.keys, [f"{error}. The keys stay as they were"])
            text = ""
        if text.strip():
            self._blank_since = None
            return parse_keys(text)
        # As it is for a moment whenever it is saved.
        self._blank_since = self._blank_since or time.monotonic()
        if time.monotonic() - self._blank_since < _GRACE_SECONDS:
            return None
        return Parsed({}, ["it is empty or gone, so no key is accepted until it is back"])
