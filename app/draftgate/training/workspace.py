"""The `--out` folder of `train`: its record, its private working files, and its room on disk."""

import shutil
from pathlib import Path
from typing import Literal

import msgspec
from pydantic import BaseModel

from draftgate.errors import ConfigError
from draftgate.messages.training import Learning, Method
from draftgate.training.head_spec import HeadSpec
from draftgate.training.split import FEWEST_PROMPTS, Split
from draftgate.tuning.folder import CONFIG, REPORT, RESULTS, Folder

RECORD, DRAFTER = "training.json", "drafter"
DEFAULT_CAP = 200 * 10**9
_WORK, _PROMPTS = "work", "work/prompts.json"
_USUAL_TOKENS = 256


class Record(BaseModel):
    """`training.json`, a stored format: within a version, fields are only added."""

    format_version: Literal[1] = 1
    method: Method
    start: str | None
    identity: dict[str, str]
    """Digests of what a resumed run must share with this one, by its name for the user."""
    aside: int = 0
    prompts: int = 0
    """To train on."""
    duplicates: int = 0
    notes: list[str] = []
    answered: bool = False
    learning: Learning | None = None
    """Null until the training has ended."""
    kept_given: bool = False
    """Whether `drafter/` holds the head that was given, since vLLM accepted more of its drafts."""
    finished: bool = False


class Workspace:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.path = folder.path.absolute()
        self.drafter = self.path / DRAFTER
        self.samples = self.path / _WORK / "samples"
        self.trainer = self.path / _WORK / "trainer"
        self.layers = self.path / _WORK / "layers"
        self.given = self.path / _WORK / "given"
        """A copy of the head that is continued."""

    def earlier(self, planned: Record) -> Record | None:
        """The record of the run to resume. One that has stored no sample binds nobody."""
        try:
            kept = Record.model_validate_json((self.path / RECORD).read_bytes())
        except FileNotFoundError:
            for name in (DRAFTER, _WORK, CONFIG, REPORT, RESULTS):
                if (self.path / name).exists():
                    raise ConfigError(
                        f"{self.path / name} would be overwritten. Choose another --out"
                    ) from None
            return None
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{self.path / RECORD} is no record that this draftgate reads. Choose another --out"
            ) from error
        if kept.finished:
            if (self.path / _PROMPTS).exists():  # It was killed at its very end.
                self.finish(kept)
            raise ConfigError(
                f"{self.path} holds a finished run: see its {REPORT}. Choose another --out, and "
                f"to go on from its head add --from {self.drafter}"
            )
        if not (kept.learning or self.stored_bytes()):
            return None
        if changed := [k for k, v in planned.identity.items() if kept.identity.get(k) != v]:
            raise ConfigError(
                f"{self.path} holds a run that differs in {', '.join(changed)}. Choose another "
                "--out, or repeat that run's command to resume it"
            )
        return kept

    def begin(self, record: Record, prompts: Split) -> None:
        self.save(record)  # First, as the mark that the folder's files are ours.
        self._remove(self.path / _WORK)
        (self.path / _WORK).mkdir(mode=0o700)
        self.samples.mkdir()
        self.trainer.mkdir()
        self.folder.write(_PROMPTS, msgspec.json.encode(prompts).decode(), private=True)

    def prompts(self) -> Split:
        """As they were when the run began, since a capture folder keeps changing."""
        try:
            return msgspec.json.decode((self.path / _PROMPTS).read_bytes(), type=Split)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{self.path / _PROMPTS} is gone or damaged, so the run cannot resume. Choose "
                "another --out"
            ) from error

    def save(self, record: Record) -> None:
        self.folder.write(RECORD, record.model_dump_json(indent=1) + "\n")

    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.samples.glob("*.safetensors"))

    def cap(self, spec: HeadSpec, asked_gb: float | None) -> int:
        """The bytes that the hidden states may take."""
        free = shutil.disk_usage(self.path).free + self.stored_bytes()
        return disk_cap(spec, int(asked_gb * 1e9) if asked_gb else None, free)

    def discard_training_files(self) -> None:
        self._remove(self.samples)
        self._remove(self.trainer)
        self._remove(self.layers)

    def deliver(self, head: Path) -> None:
        self._remove(self.drafter)
        # Not moved: safetensors leaves the weights closed to a server that has another user.
        shutil.copytree(head, self.drafter, copy_function=shutil.copyfile)

    def finish(self, record: Record) -> None:
        record.finished = True
        self.save(record)
        self.folder.forget_reference()
        self._remove(self.path / _WORK)

    @staticmethod
    def _remove(folder: Path) -> None:
        if folder.exists():
            shutil.rmtree(folder)


def disk_cap(spec: HeadSpec, asked: int | None, free: int) -> int:
    least = FEWEST_PROMPTS * _USUAL_TOKENS * spec.bytes_per_token
    spare = free - spec.head_bytes
    if asked is not None and asked < least:
        raise ConfigError(
            f"--max-disk-gb is too small: the hidden states of {FEWEST_PROMPTS} requests alone "
            f"take about {gigabytes(least)}. Raise it"
        )
    if spare < (needed := asked or 2 * least):
        raise ConfigError(
            f"--out has {gigabytes(free)} free, and training needs {gigabytes(needed)} for hidden "
            f"states and {gigabytes(spec.head_bytes)} for checkpoints. Free some, or put "
            "--out on a larger disk" + ", or lower --max-disk-gb" * bool(asked)
        )
    return asked or min(DEFAULT_CAP, spare // 2)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"
