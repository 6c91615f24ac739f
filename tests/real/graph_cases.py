"""The set-ups that `graph_probe` is asked about, and how its answers are counted."""

import json

from draftgate.config.vllm.versions import NEWEST
from tests.harness import probe
from tests.tiny import FIVE, checkpoint

BATCHES = (8, 32, 128, None)
"""Values of `max_num_seqs`. None leaves it to vLLM."""


def altered(name, folder, **changes):
    """A tiny checkpoint with another config.json."""
    folder.mkdir()
    for file in checkpoint(name).iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    config = json.loads((checkpoint(name) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


def drafters(folder):
    """Entries of a config's `models`, with the block sizes of published checkpoints."""

    def blocks(method, size):
        model = altered(method, folder / f"{method}-{size}", block_size=size)
        return FIVE[method].model(model=model)

    ngram = FIVE["eagle3"].model() | {"drafter": {"method": "ngram"}}
    return {
        **{method: FIVE[method].model() for method in ("mtp", "gemma4_mtp", "eagle3")},
        "dflash, block 8": blocks("dflash", 8),
        "dflash, block 16": blocks("dflash", 16),
        "dspark, block 7": blocks("dspark", 7),
        "ngram": ngram,
    }


def case(entry, max_num_seqs=None, options=None, **rest):
    batch = {"max_num_seqs": max_num_seqs} if max_num_seqs else {}
    return {
        "entry": entry | {"engine": {"max_model_len": 1024, **batch, **(options or {})}},
        **rest,
    }


def run(cases):
    return probe("graph_probe", NEWEST, cases)


def at_default_length(found):
    return found["fixed"][str(found["default"])]


def all_graphs(engine):
    """The full graphs of target and drafter."""
    return sum(engine["graphs"].values())


def batches(found, side="auto"):
    """Every decode batch of every part: where it is, then (full, padded) fixed and on `side`."""
    for length, fixed in found["fixed"].items():
        for part, rows in fixed["decode"][length].items():
            pairs = zip(rows, found[side]["decode"][length][part], strict=True)
            for requests, pair in enumerate(pairs, start=1):
                yield (part, int(length), requests), *pair


def lost_graphs(found, side="auto"):
    return [where for where, (had, _), (has, _) in batches(found, side) if had and not has]


def worst_padding(found):
    return max(padded / fixed for _, (_, fixed), (_, padded) in batches(found))
