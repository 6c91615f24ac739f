"""The `--out` folder: what a run keeps there, and whether a run can resume from it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from draftgate.config.flags.names import as_flag
from draftgate.config.schema import NONE
from draftgate.errors import ConfigError, DraftgateError
from draftgate.measuring.requests import Screening
from draftgate.measuring.verification import Recording
from draftgate.tuning.results import Results, read_results

RESULTS, REPORT, CONFIG = "results.json", "report.html", "draftgate.yaml"
_REFERENCE = "reference.json"
_FLAGS = ("concurrency", "seconds", "max_tokens", "temperature", "raw", "tolerance")


@dataclass(frozen=True)
class Reference:
    """The baseline's answers. They hold the prompts, so they are kept apart from the results."""

    screening: Screening
    recordings: list[Recording]


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def confirmation_logs(self) -> Path:
        return self.logs / "confirmation"

    def resume(self, planned: Results) -> Results:
        """`planned`, with all that an earlier sitting finished."""
        if not (self.path / RESULTS).exists():
            for name in (REPORT, CONFIG, _REFERENCE):
                if (self.path / name).exists():
                    raise ConfigError(
                        f"{self.path / name} would be overwritten. Choose another --out"
                    )
        elif (kept := read_results(self.path / RESULTS)).baseline.measurements:
            if changed := _changes(kept, planned):
                raise ConfigError(
                    f"{self.path} holds a run that differs in {', '.join(changed)}. Choose "
                    "another --out, or repeat that run's command to resume it"
                )
            return _merged(kept, planned)
        # The results come first, as the mark that the folder's files are ours.
        self.save(planned)
        self.forget_reference()
        return planned

    def save(self, results: Results) -> None:
        self.write(RESULTS, results.model_dump_json(indent=1) + "\n")

    def reference(self) -> Reference | None:
        try:
            return msgspec.json.decode((self.path / _REFERENCE).read_bytes(), type=Reference)
        except (OSError, msgspec.DecodeError):
            return None  # The baseline can record it again.

    def forget_reference(self) -> None:
        (self.path / _REFERENCE).unlink(missing_ok=True)

    def save_reference(self, reference: Reference) -> None:
        self.write(_REFERENCE, msgspec.json.encode(reference).decode(), private=True)

    def write(self, name: str, text: str, *, private: bool = False) -> None:
        """All or nothing, so that an interruption leaves the last version whole."""
        draft = (self.path / name).with_name(f".{Path(name).name}.tmp")
        try:
            with draft.open("w", encoding="utf-8") as file:
                if private:
                    draft.chmod(0o600)
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path / name)
        except OSError as error:
            raise FolderError(f"cannot write {self.path / name}: {error.strerror}") from error


class FolderError(DraftgateError):
    """No fault of the drafter that was being measured."""


@contextmanager
def open_folder(path: Path) -> Iterator[Folder]:
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((path / ".lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another `draftgate tune` or `train` is using {path}. Wait for it, or choose "
                "another --out"
            ) from None
        except OSError as error:
            raise ConfigError(f"--out {path} cannot be the folder: {error.strerror}") from error
        yield Folder(path)


def _changes(kept: Results, planned: Results) -> list[str]:
    old, new = kept.workload, planned.workload
    digests = {arm.name: arm.digest for arm in planned.arms}
    differs = {
        "the prompts": old.digest != new.digest,
        "the hardware": kept.hardware.gpus != planned.hardware.gpus
        or (kept.hardware.cpu, kept.hardware.cores)
        != (planned.hardware.cpu, planned.hardware.cores),
        **{as_flag(f): getattr(old, f) != getattr(new, f) for f in _FLAGS},
    }
    failed = {arm.name for arm in (*kept.drafters, *kept.confirmations) if arm.error}
    for arm in kept.arms:
        what = "the model or its options" if arm.name == NONE else f"drafter '{arm.name}'"
        # A drafter that failed may be mended or removed, and then starts afresh.
        binding = bool(arm.measurements) and arm.name not in failed
        differs[what] = binding and digests.get(arm.name) != arm.digest
    return [what for what, different in differs.items() if different]


def _merged(kept: Results, planned: Results) -> Results:
    """New drafters and further repeats join the run, and one that failed gets another try."""
    begun = {(arm.name, arm.digest): arm for arm in kept.arms if arm.measurements}
    kept.arms = [begun.get((arm.name, arm.digest), arm) for arm in planned.arms]
    for arm, plan in zip(kept.arms, planned.arms, strict=True):
        arm.needs_longer = plan.needs_longer  # A stored run may not have it.
    same = begun.keys() & {(arm.name, arm.digest) for arm in planned.arms}
    kept.confirmations = [arm for arm in kept.confirmations if (arm.name, arm.digest) in same]
    for arm in kept.confirmations:
        arm.error = None
    kept.workload.repeats = max(kept.workload.repeats, planned.workload.repeats)
    kept.summary, kept.recommendation = [], None
    return kept
