"""Keeps a sample of the generation requests. A thread does the work, and no request waits."""

import contextlib
import logging
import queue
import random
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from draftgate.capture import records, unstored, users
from draftgate.capture.files import CaptureFiles
from draftgate.capture.records import Sample
from draftgate.config.schema import CaptureSettings, Config

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 32 * 2**20
# Parsing holds the interpreter's lock, and a larger body would make streams stutter.
_LARGEST_BODY = 2 * 2**20
_PARTING_SECONDS = 2


class Recorder:
    def __init__(
        self, name: str, settings: CaptureSettings, earlier: "Recorder | None" = None
    ) -> None:
        """`earlier` is that of the same model under its last name."""
        self.settings, self._earlier = settings, earlier
        self.captured = self.unstored = 0
        self.dropped = {"slow_disk": 0, "disk_error": 0, "too_large": 0, "unreadable": 0}
        self.error: str | None = None
        """Why the last write failed, until one succeeds."""
        self._name = name
        self._files = CaptureFiles(Path(settings.dir), name, settings.max_bytes)
        self._largest = min(_LARGEST_BODY, settings.max_bytes // 2)
        self._queue: queue.SimpleQueue[Sample | None] = queue.SimpleQueue()
        # Each has one writer, so neither needs a lock.
        self._bytes_in = self._bytes_out = 0
        self._next_expiry = 0.0
        # A daemon, since a hung mount must not keep the server from ending.
        self._thread = threading.Thread(target=self._work, name="capture", daemon=True)

    def start(self) -> None:
        log.warning(
            "%s: capture is on. Users' text is kept in %s: %g%% of the requests, up to %.3g GB",
            *(self._name, self.settings.dir, 100 * self.settings.share),
            self.settings.max_bytes / 1e9,
        )
        self._thread.start()

    def offer(self, route: str, adapter: str | None, tenant: str, body: bytes) -> None:
        if route not in records.ROUTES or random.random() >= self.settings.share:
            return
        if len(body) > self._largest:
            self.dropped["too_large"] += 1
        elif self._bytes_in - self._bytes_out + len(body) > _BACKLOG_BYTES:
            self.dropped["slow_disk"] += 1
        else:
            self._bytes_in += len(body)
            self._queue.put(Sample(route, adapter, tenant, time.time(), body))

    def stop(self, patience: float) -> None:
        self._queue.put(None)
        self._thread.join(patience)

    def _work(self) -> None:
        try:
            self._files.prepare()
            if earlier := self._earlier:
                self._earlier = None
                earlier._thread.join(_PARTING_SECONDS)
                self._files.take_over(earlier._files)
        except OSError as error:
            self._note(error)
        while sample := self._next():
            try:
                self._keep(sample)
            except Exception as error:
                # Its message might quote the user's text.
                log.error("%s: capture dropped a request: %s", self._name, type(error).__name__)
                self.dropped["unreadable"] += 1
            self._bytes_out += len(sample.body)

    def _next(self) -> Sample | None:
        """Old records are deleted meanwhile, also on a server that nobody asks anything."""
        while age := self.settings.max_age:
            if time.monotonic() >= self._next_expiry:
                try:
                    self._files.expire(time.time() - age)
                except OSError as error:
                    log.error("%s: capture cannot delete old records: %s", self._name, error)
                self._next_expiry = time.monotonic() + min(max(age / 20, 0.5), 3600)
            with contextlib.suppress(queue.Empty):
                return self._queue.get(timeout=max(0, self._next_expiry - time.monotonic()))
        return self._queue.get()

    def _keep(self, sample: Sample) -> None:
        def hash_user(user: str) -> str:
            return users.hash_of(user, users.own_key(Path(self.settings.dir)))

        keeps = self.settings.keep_unstored
        try:
            if line := records.to_line(self._name, sample, hash_user, keep_unstored=keeps):
                self._files.append(line)
                self.captured, self.error = self.captured + 1, None
        except records.Unstored:
            self._count_unstored()
        except OSError as error:
            self._note(error)
            self.dropped["disk_error"] += 1

    def _count_unstored(self) -> None:
        if not self.unstored:
            log.warning(
                '%s: capture leaves out requests that say "store": false. To keep them, set '
                "capture.keep_unstored",
                self._name,
            )
        with contextlib.suppress(OSError):
            unstored.count_one(Path(self.settings.dir))  # For `train` to explain a lack of prompts.
        self.unstored += 1

    def _note(self, error: OSError) -> None:
        cause = (
            f"cannot write to {self.settings.dir}: {error.strerror}. Samples are dropped "
            "until the folder is writable and has room"
        )
        if cause != self.error:
            log.error("%s: capture %s", self._name, cause)
        self.error = cause


Recorders = dict[str, Recorder]
"""By the name of each model that captures."""


def follow(recorders: Recorders, config: Config, renamed_from: Mapping[str, str | None]) -> None:
    """Starts and stops recorders until they are those that the config asks for."""
    gone = {name: each for name, each in recorders.items() if name not in config.models}
    for name in list(recorders):
        if name not in config.models or config.models[name].capture != recorders[name].settings:
            recorders.pop(name).stop(0.1)
    for name, model in config.models.items():
        if model.capture and name not in recorders:
            recorders[name] = Recorder(name, model.capture, gone.get(renamed_from.get(name) or ""))
            recorders[name].start()


@contextlib.contextmanager
def recording(config: Config) -> Iterator[Recorders]:
    recorders: Recorders = {}
    follow(recorders, config, {})
    try:
        yield recorders
    finally:
        deadline = time.monotonic() + _PARTING_SECONDS
        for recorder in recorders.values():
            recorder.stop(max(0, deadline - time.monotonic()))
