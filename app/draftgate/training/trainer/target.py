"""The target as speculators sees it: a plain Llama's config, and three layers from the engine."""

import json
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from draftgate.errors import ConfigError
from draftgate.messages.training import (
    EMBEDDINGS,
    LAYERS_FILE,
    NORM,
    OUTPUT,
    PROBES_FILE,
    SCALE_FILE,
    Job,
    Probe,
)

# Rounding to 16 bits swaps tokens that are this close, in logprob.
_TIE = 0.5
_LEAST_AGREEMENT = 0.9


def describe(job: Job, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(job.layout), "utf-8")


def write_placeholders(job: Job, folder: Path) -> None:
    """For a rehearsal, before an engine has given the real layers."""
    vocabulary, width = job.layout["vocab_size"], job.layout["hidden_size"]
    embeddings = torch.zeros(vocabulary, width, dtype=torch.bfloat16)
    save_file({EMBEDDINGS: embeddings, NORM: torch.ones(width)}, folder / LAYERS_FILE)
    (folder / SCALE_FILE).write_text("1")


def layer(folder: Path, name: str) -> Any:
    with safe_open(folder / LAYERS_FILE, "pt") as layers:
        # Placeholders have one matrix for both.
        return layers.get_tensor(name if name in layers.keys() else EMBEDDINGS)  # noqa: SIM118


def logit_scale(folder: Path) -> float:
    return float((folder / SCALE_FILE).read_bytes())


def check_logits(job: Job) -> None:
    """A head learns from logits that are made of the stored states. They must be vLLM's."""
    folder, rows, tops = Path(job.layers), [], []
    for probe in TypeAdapter(list[Probe]).validate_json((folder / PROBES_FILE).read_bytes()):
        # The last token has no state, and each other state gives the token after it.
        states = load_file(folder / probe.sample)["hidden_states"][:, -1]
        rows.append(states[-len(probe.top_logprobs) :].float())
        tops += probe.top_logprobs
    gain, eps = layer(folder, NORM).float(), job.layout["rms_norm_eps"]
    normed = torch.nn.functional.rms_norm(torch.cat(rows), gain.shape, gain, eps)
    parts = layer(folder, OUTPUT).split(8192)
    logits = torch.cat([normed @ part.float().T for part in parts], dim=1)
    agreed = sum(
        top.get(token, -torch.inf) >= max(top.values()) - _TIE
        for token, top in zip(logits.argmax(dim=1).tolist(), tops, strict=True)
    )
    if agreed < _LEAST_AGREEMENT * len(tops):
        raise ConfigError(
            f"the logits that it makes from the stored hidden states give vLLM's token at only "
            f"{agreed} of {len(tops)} places, so a head would learn the wrong tokens. Either this "
            "family has more than an RMS norm and a matrix after its last layer, which speculators "
            "cannot follow, or this vLLM stores the wrong states. Try another version of vLLM, or "
            "use a published drafter, MTP or `ngram`"
        )
    (folder / SCALE_FILE).write_text(json.dumps(_fitted_scale(logits, tops)))


def _fitted_scale(logits: Any, tops: list[dict[int, float]]) -> float:
    """Some families scale or cap their logits, which sets how sure the target is."""
    ours: list[Any] = []
    theirs: list[Any] = []
    for row, top in zip(logits, tops, strict=True):
        given = torch.tensor(list(top.values()))
        likely = given > -1000  # vLLM writes -9999 for a token that cannot come.
        for spreads, values in ((ours, row[list(top)][likely]), (theirs, given[likely])):
            spreads.append(values - values.mean())
    own, wanted = torch.cat(ours), torch.cat(theirs)
    scale = float(own @ wanted / (own @ own))
    return scale if scale > 0 else 1.0
