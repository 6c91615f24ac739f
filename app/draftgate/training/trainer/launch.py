"""Starts speculators' training on each GPU, or on the CPU."""

import os
import shutil
import socket
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from speculators.train import checkpointer, cli, trainer

from draftgate.host import cpu
from draftgate.messages.training import HEAD_FOLDER, Job, Learning
from draftgate.training.trainer import heads, recipe, session
from draftgate.training.trainer.corpus import Corpus, lay_out, save_frequencies


def rehearse(job: Job) -> None:
    folder = Path(job.folder, "rehearsal")
    folder.mkdir(exist_ok=True)
    corpus = Corpus(folder / "data", 2, 1, 1, 1, 1, 1)
    save_frequencies(corpus.folder, Counter([0]))
    config = _settings(job, corpus, on_gpu=False)
    config.dry_run = True
    cli.main(config)
    shutil.rmtree(folder)


def train(job: Job) -> None:
    folder = Path(job.folder)
    corpus = lay_out(Path(job.samples), folder / "data")
    visible = list(range(torch.cuda.device_count()))
    gpus = visible and (job.devices or visible)
    # Each needs validation batches of its own.
    gpus = gpus[: max(1, corpus.validation_tokens // recipe.batch_tokens(corpus, on_gpu=True) // 2)]
    config = _settings(job, corpus, on_gpu=bool(gpus))
    facts = Learning(samples=corpus.samples, answer_tokens=corpus.answer_tokens)
    if gpus:
        facts.device = f"{len(gpus)} × {torch.cuda.get_device_name(gpus[0])}"
        arguments = (gpus, _free_port(), config, job, facts)
        # Not torchrun, whose workers leave the process group and would outlive a kill.
        torch.multiprocessing.spawn(_on_gpu, arguments, nprocs=len(gpus))
    else:
        facts.device = f"{min(torch.get_num_threads(), cpu.usable_cores())} CPU cores"
        _on_cpu(config, job, facts)
    checkpoints = Path(config.trainer.save_path)
    learning = session.latest(checkpoints)
    assert learning
    session.publish(learning, folder)
    heads.export(session.best_folder(checkpoints, learning), job.target, folder / HEAD_FOLDER)


def _settings(job: Job, corpus: Corpus, *, on_gpu: bool) -> Any:
    target, start = heads.target_folder(job), Path(job.folder, "start")
    if job.start:
        heads.stage(job, target, start)
    return recipe.settings(job, target, corpus, start, on_gpu=on_gpu)


def _on_gpu(rank: int, gpus: list[int], port: int, config: Any, job: Job, facts: Learning) -> None:
    place = {"RANK": rank, "LOCAL_RANK": gpus[rank], "WORLD_SIZE": len(gpus), "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    _fit(config, job, facts)


def _on_cpu(config: Any, job: Job, facts: Learning) -> None:
    """speculators assumes an accelerator in these three places."""
    trainer.get_local_rank = checkpointer.get_current_device = lambda: "cpu"
    torch.accelerator.synchronize = lambda: None
    _fit(config, job, facts)


def _fit(config: Any, job: Job, facts: Learning) -> None:
    cli.Trainer = partial(session.Session, job=job, facts=facts)
    cli.main(config)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
