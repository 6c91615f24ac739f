"""The settings of speculators' trainer, for a CPU or for GPUs."""

import shutil
from pathlib import Path
from typing import Any

from speculators.train.config import TrainConfig

from draftgate.host import cpu
from draftgate.messages.training import Job
from draftgate.training.trainer.corpus import Corpus

_SMALLEST_VOCABULARY, _LARGEST_VOCABULARY = 2048, 32768
# In place of flex attention and the fused loss. A dense mask grows with the anchors squared.
_PLAIN_KERNELS = {"draft_attn_impl": "sdpa", "loss_implementation": "eager", "max_anchors": 256}
_ON_CPU = _PLAIN_KERNELS | {"optimizer": "adamw", "num_workers": 0, "max_anchors": 64}
_MOST_WORKERS = 2


def batch_tokens(corpus: Corpus, *, on_gpu: bool) -> int:
    """Room for the longest sample, in whole blocks of flex attention."""
    return max(4096 if on_gpu else 512, -(-corpus.longest // 128) * 128)


def loading(batch_bytes: int, gpus: int, shared_bytes: int) -> dict[str, int]:
    """Workers hand their batches over in shared memory, and are killed if it runs out."""
    # On each GPU, two loaders' workers each have a batch waiting and one being made. Half is spare.
    fitting = shared_bytes // 2 // (gpus * 2 * 2 * batch_bytes)
    return {"num_workers": min(_MOST_WORKERS, fitting), "prefetch_factor": 1}


def settings(job: Job, corpus: Corpus, start: Path, gpus: int) -> Any:
    on_gpu = bool(gpus)
    tokens = batch_tokens(corpus, on_gpu=on_gpu)
    chosen: dict[str, Any] = {
        "speculator_type": job.method,
        "verifier_name_or_path": job.layers,
        "data_path": str(corpus.folder),
        "save_path": str(corpus.folder.with_name("checkpoints")),
        "on_missing": "raise",  # Its default calls a server at port 8000.
        "total_seq_len": tokens,
        "train_data_ratio": corpus.training_share,
        "scheduler_type": "none",  # The session sets the rate, by the clock.
        "log_freq": 50,
        **(_PLAIN_KERNELS if job.plain_kernels else {}),
    }
    if on_gpu:
        batch_bytes = tokens * 2 * job.layout["hidden_size"] * (len(job.taps) + 1)
        chosen |= loading(batch_bytes, gpus, shutil.disk_usage("/dev/shm").free)
    else:
        chosen |= _ON_CPU
    if not on_gpu and cpu.emulates_bfloat16():
        chosen["hidden_states_dtype"] = "float32"
    if job.start:
        # A lower rate, so that it keeps what it knows. A CPU's round has too few steps for that.
        on_cpu = 2e-3 if job.is_revision else 5e-4
        chosen |= {"from_pretrained": str(start), "lr": 2e-4 if on_gpu else on_cpu}
    else:
        chosen |= {"target_layer_ids": job.taps, "lr": 1e-3 if on_gpu else 2e-3}
        size = min(1 << corpus.distinct_tokens.bit_length(), _LARGEST_VOCABULARY)
        # Revisions keep the size, so where it costs little the first leaves room for more.
        size = max(
            size, _LARGEST_VOCABULARY if job.is_revision and on_gpu else _SMALLEST_VOCABULARY
        )
        if size < job.layout["vocab_size"]:
            chosen["draft_vocab_size"] = size
        chosen["mask_token_id"] = job.layout["eos_token_id"]  # Or it would look for a tokenizer.
        if job.method == "dflash" and not on_gpu:
            # Five layers and 16 places would cost a CPU more than they save.
            chosen |= {"num_layers": 1, "block_size": 8}
    return TrainConfig.from_sources(cli=chosen, argv=[])
