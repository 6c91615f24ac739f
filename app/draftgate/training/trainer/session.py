"""speculators' trainer, bounded by the clock, and with checkpoints that survive a kill."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from speculators.train.trainer import Trainer

from draftgate.messages.training import FEWEST_STEPS, PROGRESS_FILE, Job, Learning, Validation
from draftgate.training.trainer import target
from draftgate.training.trainer.corpus import Corpus

_CHECKS = 12
# Past this a head learns its samples by heart, while its loss still falls.
_MOST_PASSES = 12
_WARM_UP_STEPS, _SEEN_BATCHES = 20, 8
_LEARNING = "learning.json"


class _Done(Exception):
    pass


@dataclass
class _Batches:
    """The first of a loader's."""

    loader: Any
    count: int
    batch_sampler = None

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.loader, self.count)


class Session(Trainer):  # type: ignore[misc]
    """Each check validates the head, and saves it in a folder named after the check's number."""

    def __init__(self, model: Any, *args: Any, job: Job, corpus: Corpus, facts: Learning) -> None:
        model.verifier_norm.weight.data *= target.logit_scale(Path(job.layers))
        if model.t2d is not None:
            facts.known_share = float(model.t2d[list(corpus.unseen)].float().mean())
        super().__init__(model, *args)
        if not torch.cuda.is_available():
            self.device_type = "cpu"
        self._folder: Path = self.checkpointer.path
        self._budget = job.seconds
        self._learning = latest(self._folder) or facts
        self._learning.steps_per_pass = len(self.train_loader)
        steps = (job.passes or _MOST_PASSES) * len(self.train_loader)
        self._most_steps = steps if job.passes else max(steps, FEWEST_STEPS)
        self.global_step = self._learning.step
        self._began = time.monotonic() - self._learning.seconds
        self._told = 0.0
        self._next_check = self._learning.progress + 1 / _CHECKS

    def run_training(self) -> None:
        if not self._learning.curve:
            self._check()
        self._set_rate()
        with contextlib.suppress(_Done):
            # The number only seeds the order of a pass.
            for seed in itertools.count(self.global_step) if self._learning.progress < 1 else ():
                self.train_epoch(seed, step_callback=self._after_step)

    def _after_step(self) -> None:
        learning = self._learning
        learning.step, learning.seconds = self.global_step, self._elapsed()
        shares = (learning.seconds / self._budget, learning.step / self._most_steps)
        learning.progress = min(1, max(shares))
        if learning.progress >= min(1, self._next_check):
            self._next_check = learning.progress + 1 / _CHECKS
            self._check()
        if learning.progress == 1:
            raise _Done
        if self.rank == 0 and learning.seconds > self._told + 1:
            self._told = learning.seconds
            publish(learning, self._folder.parent)
        self._set_rate()

    def _elapsed(self) -> float:
        """The first rank's, so that all decide alike."""
        seconds = time.monotonic() - self._began
        if not self.is_distributed:
            return seconds
        shared = torch.tensor(seconds, device=self.local_rank)
        torch.distributed.broadcast(shared, 0)
        return float(shared)

    def _set_rate(self) -> None:
        share = min(1, (self.global_step + 1) / _WARM_UP_STEPS) * (1 - self._learning.progress)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.config.lr * share

    def _check(self) -> None:
        learning = self._learning
        # The same anchors every time, or DFlash's checks would differ by luck.
        with torch.random.fork_rng([self.local_rank] if self.is_distributed else []):
            torch.manual_seed(0)
            learning.curve.append(_point(self.val_epoch(0), learning))
            if learning.progress == 1:
                learning.curve[-1].seen_length = self._seen_length()
        self.model.train()
        self.checkpointer.save_checkpoint(self.model, self.optimizers, "saving")
        if self.rank == 0:
            number = str(len(learning.curve) - 1)
            (self._folder / "saving" / _LEARNING).write_text(learning.model_dump_json(), "utf-8")
            (self._folder / "saving").rename(self._folder / number)
            for old in self._folder.glob("[0-9]*"):
                if old not in (self._folder / number, best_folder(self._folder, learning)):
                    shutil.rmtree(old)

    def _seen_length(self) -> float:
        """On batches that it has learned from, which tells a lack of examples from other faults."""
        unseen: Any = self.val_loader
        self.val_loader: Any = _Batches(
            self.train_loader, min(len(self.train_loader), _SEEN_BATCHES)
        )
        try:
            return _point(self.val_epoch(0), self._learning).accepted_length
        finally:
            self.val_loader = unseen


def latest(checkpoints: Path) -> Learning | None:
    saved = (
        Learning.model_validate_json(f.read_bytes())
        for f in checkpoints.glob(f"[0-9]*/{_LEARNING}")
    )
    return max(saved, key=lambda learning: len(learning.curve), default=None)


def best_folder(checkpoints: Path, learning: Learning) -> Path:
    return checkpoints / str(learning.curve.index(learning.best))


def publish(learning: Learning, folder: Path) -> None:
    draft = folder / f".{PROGRESS_FILE}"
    draft.write_text(learning.model_dump_json(), "utf-8")
    draft.replace(folder / PROGRESS_FILE)


def _point(metrics: dict[str, float], learning: Learning) -> Validation:
    named = {name.removesuffix("_epoch"): value for name, value in metrics.items()}
    if not torch.tensor(named["loss"]).isfinite():
        raise ArithmeticError("the loss is no longer a number. Try the other --method")
    positions = [v for k, v in named.items() if k.startswith(("full_acc_", "position_"))]
    return Validation(
        step=learning.step,
        seconds=learning.seconds,
        loss=named["loss"],
        # EAGLE-3's accuracies are of whole runs, and DFlash counts its runs itself.
        accepted_length=named.get("eal") or 1 + sum(positions),
        positions=positions,
    )
