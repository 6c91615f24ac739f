"""The head that is continued: into the trainer as vLLM reads it, and back into its own format.

speculators' converters would fill what a head shares with its target with random numbers.
"""

import json
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig

from draftgate.errors import ConfigError
from draftgate.messages.training import EMBEDDINGS, OUTPUT, Job
from draftgate.training.trainer import heads, target
from draftgate.training.trainer.given_config import trainers_config

Tensors = dict[str, Any]
_MASK_FILE = "mask_embedding.pt"
_FILES = ["config.json", "*.safetensors", "pytorch_model*.bin", _MASK_FILE]
_EMBEDDINGS, _OUTPUT = "embed_tokens.weight", "lm_head.weight"
_FROZEN = (_EMBEDDINGS, _OUTPUT, "d2t", "t2d")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_OTHERWISE = "Leave out --from to train a new head"


class Given:
    def __init__(self, job: Job) -> None:
        assert job.start
        self._job, self._folder = job, Path(job.start)
        if not self._folder.is_dir():
            fetched = snapshot_download(job.start, allow_patterns=_FILES, token=job.hub_token)
            self._folder = Path(fetched)
        self._config = json.loads((self._folder / "config.json").read_bytes())
        self._tensors = _read(self._folder)

    def follow(self, counts: Counter[int], layers: Path) -> None:
        """Makes it a revision: its vocabulary takes in the traffic's tokens, and keeps its size.

        That works where its output layer is rows of the target's, as speculators leaves it.
        """
        own = self._tensors
        if _EMBEDDINGS in own and _is_close(own[_EMBEDDINGS], target.layer(layers, EMBEDDINGS)):
            del own[_EMBEDDINGS]  # vLLM takes the target's, and they can be most of the file.
        if not own.keys() >= {"d2t", _OUTPUT}:
            return
        output, places = target.layer(layers, OUTPUT), torch.arange(len(own["d2t"]))
        known = places + own["d2t"]
        if not _is_close(own[_OUTPUT], output[known]):
            return
        tokens = torch.tensor(renewed(known.tolist(), counts))
        own |= {
            _OUTPUT: output[tokens].to(own[_OUTPUT].dtype),
            "d2t": (tokens - places).to(own["d2t"].dtype),
        }
        if "t2d" in own:
            own["t2d"] = torch.zeros_like(own["t2d"]).index_fill(0, tokens, True)

    def stage(self, layers: Path, folder: Path) -> None:
        """With this target as its own, or it would learn to match the model that it names."""
        has_qk_norms = any(".q_norm." in name for name in self._tensors)
        config = trainers_config(self._config, self._job, has_qk_norms=has_qk_norms)
        with heads.whole(folder) as draft:
            heads.write_config(config, str(layers), draft)
            shapes = _shapes(draft)
            tensors = self._renamed(shapes)
            tensors |= self._vocabulary(tensors, config["draft_vocab_size"], layers)
            tensors = {
                name: each
                for name, each in tensors.items()
                if name in shapes or name not in _FROZEN
            }
            _require_match(tensors, shapes)
            _save(tensors, draft)

    def export(self, checkpoint: Path | None, folder: Path) -> None:
        """With the weights that `checkpoint` has learned, or else as it was given."""
        tensors = dict(self._tensors)
        learned = _read(checkpoint) if checkpoint else {}
        for name, tensor in self._tensors.items():
            parts = _names(name)
            if parts[0] in learned and parts[0] not in _FROZEN:
                tensors[name] = torch.cat([learned[part] for part in parts]).to(tensor.dtype)
        with heads.whole(folder) as draft:
            _save(tensors, draft)
            heads.write_config(self._config, self._job.target, draft)
            if (self._folder / _MASK_FILE).exists():
                shutil.copyfile(self._folder / _MASK_FILE, draft / _MASK_FILE)

    def _renamed(self, shapes: dict[str, Any]) -> Tensors:
        tensors: Tensors = {}
        for name, tensor in self._tensors.items():
            if len(parts := _names(name)) > 1 and shapes.keys() >= set(parts):
                rows = [shapes[part][0] for part in parts]
                tensors |= dict(zip(parts, tensor.split(rows), strict=True))
            elif not name.startswith("verifier_") and "rotary_emb" not in name:
                tensors[parts[0]] = tensor
        return tensors

    def _vocabulary(self, tensors: Tensors, size: int, layers: Path) -> Tensors:
        """vLLM takes the target's layer where a head has none."""
        embeddings, output = (
            tensors[own] if own in tensors else target.layer(layers, shared)
            for own, shared in ((_EMBEDDINGS, EMBEDDINGS), (_OUTPUT, OUTPUT))
        )
        if (self._folder / _MASK_FILE).exists():
            mask = torch.load(self._folder / _MASK_FILE, weights_only=True)
            own = self._config | self._config.get("dflash_config", {})
            embeddings = embeddings.clone()
            embeddings[own["mask_token_id"]] = mask["embedding"] if isinstance(mask, dict) else mask
        whole, offsets = self._job.layout["vocab_size"], tensors.get("d2t", torch.zeros(size))
        if len(offsets) != size or len(output) < size:
            raise ConfigError(
                f"--from has other tensors than its draft_vocab_size says. {_OTHERWISE}"
            )
        # speculators wants the rows in the order of the target's tokens.
        tokens, order = (torch.arange(size) + offsets.long()).sort()
        if len(tokens.unique()) < size or tokens[0] < 0 or tokens[-1] >= whole:
            raise ConfigError(
                f"the d2t of --from repeats a token, or is past the vocabulary. {_OTHERWISE}"
            )
        return {
            _EMBEDDINGS: embeddings,
            _OUTPUT: output[order],
            "d2t": tokens - torch.arange(size),
            "t2d": torch.zeros(whole, dtype=torch.bool).index_fill(0, tokens, True),
        }


def renewed(known: list[int], counts: Counter[int]) -> list[int]:
    """The commonest tokens. One that is known wins a tie, and so does a lower id, as commoner."""
    old = set(known)
    ranked = sorted(
        old | counts.keys(), key=lambda token: (-counts[token], token not in old, token)
    )
    return sorted(ranked[: len(known)])


def _is_close(own: Any, theirs: Any) -> bool:
    """But for rounding to 16 bits."""
    parts = zip(own.split(8192), theirs.split(8192), strict=False)
    return own.shape == theirs.shape and all(
        torch.allclose(a.float(), b.float(), 0.01, 1e-6) for a, b in parts
    )


def _names(name: str) -> list[str]:
    """The trainer's names for the parts of a tensor."""
    name = name.removeprefix("model.").replace("midlayer.", "layers.0.")
    for fused, parts in _FUSED.items():
        if fused in name:
            return [name.replace(fused, part) for part in parts]
    return [name]


def _read(folder: Path) -> Tensors:
    if files := sorted(folder.glob("*.safetensors")):
        shards = map(load_file, files)
    else:
        files = sorted(folder.glob("pytorch_model*.bin"))
        shards = map(lambda file: torch.load(file, "cpu", weights_only=True), files)  # noqa: C417
    if not files:
        raise ConfigError(f"--from has no weights in {folder}. Download it again")
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def _save(tensors: Tensors, folder: Path) -> None:
    apart = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(apart, folder / "model.safetensors", {"format": "pt"})


def _shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    config = SpeculatorModelConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = SpeculatorModel.registered_model_class_from_config(config)(config)
    own = model.state_dict().items()
    return {name: tuple(each.shape) for name, each in own if not name.startswith("verifier_")}


def _require_match(tensors: Tensors, shapes: dict[str, tuple[int, ...]]) -> None:
    """transformers would fill a gap with random numbers, and drop what it has no place for."""
    for name in sorted({*tensors, *shapes}):
        if name not in shapes:
            fault = f"has the tensor {name}, for which speculators' head has no place"
        elif name not in tensors:
            fault = f"lacks the tensor {name}"
        elif (shape := tuple(tensors[name].shape)) != shapes[name]:
            fault = f"has {name} of shape {shape}, where speculators' head has {shapes[name]}"
        else:
            continue
        raise ConfigError(f"--from {fault}, so it cannot be continued. {_OTHERWISE}")
