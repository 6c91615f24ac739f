"""Starts speculators' training on each GPU, or on the CPU."""

import os
import socket
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from speculators.model import DraftVocabMixin
from speculators.models.dflash import DFlashDraftModel
from speculators.models.eagle3.rotary_partial import install_partial_neox_rotary
from speculators.train import checkpointer, cli, trainer

from draftgate.host import cpu
from draftgate.messages.training import GIVEN_FOLDER, HEAD_FOLDER, Job, Learning
from draftgate.training.trainer import heads, recipe, session, target
from draftgate.training.trainer.corpus import Corpus, lay_out, save_frequencies
from draftgate.training.trainer.given import Given


def rehearse(job: Job) -> None:
    with tempfile.TemporaryDirectory(dir=job.folder) as folder:
        build_untrained(job, Path(folder))


def build_untrained(job: Job, folder: Path) -> Path:
    """A head of the right shape, made with no answers and none of the target's weights."""
    job = job.model_copy(update={"layers": str(folder), "folder": str(folder)})
    target.write_placeholders(job, folder)
    corpus = Corpus(folder / "data", 2, 1, 1, 1, 1, 1)
    save_frequencies(corpus.folder, Counter([0]))
    config = _settings(job, corpus, Given(job) if job.start else None, gpus=0)
    config.dry_run = True
    cli.main(config)
    heads.export(Path(config.trainer.save_path), job.target, folder / HEAD_FOLDER)
    return folder / HEAD_FOLDER


def train(job: Job) -> None:
    folder = Path(job.folder)
    corpus = lay_out(Path(job.samples), folder / "data")
    visible = list(range(torch.cuda.device_count()))
    gpus = visible and (job.devices or visible)
    # Each needs validation batches of its own.
    gpus = gpus[: max(1, corpus.validation_tokens // recipe.batch_tokens(corpus, on_gpu=True) // 2)]
    given = Given(job) if job.start else None
    if given and job.is_revision:
        given.follow(corpus.counts, Path(job.layers))
    config = _settings(job, corpus, given, len(gpus))
    facts = Learning(samples=corpus.samples, answer_tokens=corpus.answer_tokens)
    if gpus:
        facts.device = f"{len(gpus)} × {torch.cuda.get_device_name(gpus[0])}"
        arguments = (gpus, _free_port(), config, job, corpus, facts)
        # Not torchrun, whose workers leave the process group and would outlive a kill.
        torch.multiprocessing.spawn(_on_gpu, arguments, nprocs=len(gpus))
    else:
        facts.device = f"{min(torch.get_num_threads(), cpu.usable_cores())} CPU cores"
        _on_cpu(config, job, corpus, facts)
    checkpoints = Path(config.trainer.save_path)
    learning = session.latest(checkpoints)
    assert learning
    session.publish(learning, folder)
    best = session.best_folder(checkpoints, learning)
    if given:
        given.export(None, folder / GIVEN_FOLDER)
        given.export(best if learning.best.step else None, folder / HEAD_FOLDER)
    else:
        heads.export(best, job.target, folder / HEAD_FOLDER)


def _settings(job: Job, corpus: Corpus, given: Given | None, gpus: int) -> Any:
    layers, start = Path(job.layers), Path(job.folder, "start")
    target.describe(job, layers)
    if given:
        given.stage(layers, start)
    return recipe.settings(job, corpus, start, gpus)


def _on_gpu(rank: int, gpus: list[int], port: int, *run: Any) -> None:
    place = {"RANK": rank, "LOCAL_RANK": gpus[rank], "WORLD_SIZE": len(gpus), "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    _fit(*run)


def _on_cpu(*run: Any) -> None:
    """speculators assumes an accelerator in these three places."""
    trainer.get_local_rank = checkpointer.get_current_device = lambda: "cpu"
    torch.accelerator.synchronize = lambda: None
    _fit(*run)


def _fit(config: Any, job: Job, corpus: Corpus, facts: Learning) -> None:
    install_partial_neox_rotary()
    # As vLLM does, and as its EAGLE-3 does: a head's own embeddings and output layer are kept.
    DFlashDraftModel.load_verifier_weights = DraftVocabMixin.load_verifier_weights
    cli.Trainer = partial(session.Session, job=job, corpus=corpus, facts=facts)
    cli.main(config)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
