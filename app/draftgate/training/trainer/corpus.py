"""Lays the stored samples out as the data set that speculators reads."""

import itertools
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from datasets import Dataset
from safetensors import safe_open

from draftgate.messages.training import validation_count


@dataclass(frozen=True)
class Corpus:
    folder: Path
    samples: int
    validation_samples: int
    validation_tokens: int
    answer_tokens: int
    distinct_tokens: int
    longest: int
    counts: Counter[int] = field(default_factory=Counter)
    """Of the tokens in the answers that are trained on."""
    unseen: tuple[int, ...] = ()
    """The tokens of the answers that are kept for validation."""

    @property
    def training_share(self) -> float:
        """speculators rounds down, so half a sample is added."""
        return (self.samples - self.validation_samples + 0.5) / self.samples


def lay_out(samples: Path, folder: Path) -> Corpus:
    # speculators validates on the last rows, and the first samples are those meant for that.
    files = sorted(samples.glob("*.safetensors"), key=lambda file: -int(file.stem))
    rows = []
    for file in files:
        with safe_open(file, "pt") as tensors:
            tokens, mask = (tensors.get_tensor(name) for name in ("token_ids", "loss_mask"))
        rows.append({"input_ids": tokens.numpy(), "loss_mask": mask.numpy(), "seq_len": len(mask)})
    shutil.rmtree(folder, ignore_errors=True)
    Dataset.from_list(rows).with_format("torch").save_to_disk(folder)
    (folder / "hidden_states").mkdir()
    for index, file in enumerate(files):
        (folder / "hidden_states" / f"hs_{index}.safetensors").symlink_to(file)

    kept = validation_count(len(rows))
    answers = [row["input_ids"][row["loss_mask"]].tolist() for row in rows]
    counts = Counter(itertools.chain(*answers[:-kept]))
    save_frequencies(folder, counts)
    return Corpus(
        folder=folder,
        samples=len(rows),
        validation_samples=kept,
        validation_tokens=sum(row["seq_len"] for row in rows[-kept:]),
        answer_tokens=sum(map(len, answers)),
        distinct_tokens=len(counts),
        longest=max(row["seq_len"] for row in rows),
        counts=counts,
        unseen=tuple(itertools.chain(*answers[-kept:])),
    )


def save_frequencies(folder: Path, counts: Counter[int]) -> None:
    """The head drafts only the commonest tokens, which makes it much cheaper to run."""
    folder.mkdir(exist_ok=True)
    torch.save(dict(counts), folder / "token_freq.pt")
