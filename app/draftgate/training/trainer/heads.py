"""The checkpoints that go into the trainer and come out of it."""

import json
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.torch import save_file
from speculators.convert.dflash.converter import DFlashConverter
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from speculators.convert.utils import load_checkpoint_weights
from speculators.utils.loading import load_model_layers

from draftgate.messages.training import Job

_FILES = ["config.json", "*.safetensors", "*.index.json", "pytorch_model*.bin"]
_EMBEDDINGS = "embed_tokens.weight"


def target_folder(job: Job) -> str:
    """What the engine has loaded. speculators would fetch the default revision instead."""
    if Path(job.target).is_dir():
        return str(Path(job.target).absolute())
    options = job.hub_options
    config = hf_hub_download(
        job.target,
        "config.json",
        revision=options.get("revision"),
        cache_dir=options.get("cache_dir"),
        token=options.get("token"),
    )
    return str(Path(config).parent)


def stage(job: Job, target: str, folder: Path) -> None:
    """The head to continue, in speculators' format and with this target as its own.

    Left as it is, it would learn to match the output layer of the model that it names.
    """
    assert job.start
    source = Path(job.start)
    if not source.is_dir():
        token = job.hub_options.get("token")
        source = Path(snapshot_download(job.start, allow_patterns=_FILES, token=token))
    shutil.rmtree(folder, ignore_errors=True)
    config = json.loads((source / "config.json").read_bytes())
    if "speculators_model_type" not in config:
        _convert(job, config, source, target, folder)
        source = folder
    weights = load_checkpoint_weights(source)
    if job.method == "eagle3" and _EMBEDDINGS not in weights:
        # vLLM shares the target's, where speculators would leave them random.
        weights |= load_model_layers([_EMBEDDINGS], target)
    config = _config(source, target)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(config, "utf-8")


def _convert(job: Job, config: dict[str, Any], source: Path, target: str, folder: Path) -> None:
    if job.method == "dflash":
        DFlashConverter().convert(source, folder, target, False, job.taps)
        return
    Eagle3Converter().convert(
        *(source, folder, target, False),
        norm_before_residual=bool(config.get("norm_before_residual")),
        eagle_aux_hidden_state_layer_ids=job.taps,
    )
    if rope := config.get("rope_parameters"):  # The converter knows only the older keys.
        converted = json.loads((folder / "config.json").read_bytes())
        converted["transformer_layer_config"]["rope_parameters"] = rope
        (folder / "config.json").write_text(json.dumps(converted))


def export(checkpoint: Path, target: str, folder: Path) -> None:
    """The config and the weights alone, whole or not at all."""
    draft = folder.with_suffix(".tmp")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    for file in checkpoint.glob("*.safetensors*"):
        shutil.copyfile(file, draft / file.name)
    (draft / "config.json").write_text(_config(checkpoint, target), "utf-8")
    draft.rename(folder)


def _config(folder: Path, target: str) -> str:
    config = json.loads((folder / "config.json").read_bytes())
    config["speculators_config"]["verifier"]["name_or_path"] = target
    config.pop("auto_map", None)  # It names code that is not copied, and that vLLM does not need.
    return json.dumps(config, indent=2) + "\n"
