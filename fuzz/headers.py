"""Any weights file or index ends in a printable verdict, and we read what `safetensors` reads."""

import json
from contextlib import suppress
from pathlib import Path

import safetensors

from draftgate.config.schema import Model
from draftgate.drafters.checkpoints.checkpoint import Checkpoint, CheckpointCache, Tensor
from draftgate.drafters.checkpoints.files import LocalFiles, Unreadable
from draftgate.drafters.plan import plan_drafter
from fuzz import assert_ours, stretch

_SIZES = {"model_type": "llama", "hidden_size": 2, "vocab_size": 8, "num_hidden_layers": 12}
_DRAFTS = (
    _SIZES | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1},
    _SIZES | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1},
    _SIZES | {"model_type": "gemma4_assistant", "backbone_hidden_size": 2},
    _SIZES | {"num_nextn_predict_layers": 1},
)
_RAW, _INDEXED = 4, 8
_NAMES = (b"fc.weight", b"pre_projection.weight", b"model.layers.12.a", b"mtp.fc", b"d2t")
_HEADER = b'{"__metadata__":{"a":"b"},"%b":{"dtype":"F16","shape":[2,6],"data_offsets":[0,24]}}'
_INDEX = b'{"weight_map":{"fc.weight":"model.safetensors","model.layers.12.a":"b/c"}}'
# A byte that picks the config and the layout, then the header, a NUL and the index.
SEEDS = [
    *(bytes([kind]) + _HEADER % name for kind in range(len(_DRAFTS)) for name in _NAMES),
    *(bytes([_INDEXED + kind]) + _HEADER % _NAMES[0] + b"\0" + _INDEX for kind in (0, 3)),
    bytes([_RAW]) + b"\2\0\0\0\0\0\0\0{}",
    bytes([_RAW]) + b"version 1",
]
WORDS = [
    *_NAMES,
    *(b"BF16", b"I32", b"null", b"-1", b"1e999", b"[]", b"{}", b"\\ud800", b"\\u0000", b"../"),
    *(b"layers.", b"~2a~", b"midlayer.", "²".encode()),
]


def check(data: bytes, folder: Path) -> None:
    kind, content = (data or b"\0")[0], stretch(data[1:])
    header, _, index = content.partition(b"\0")
    weights = content if kind & _RAW else len(header).to_bytes(8, "little") + header + bytes(24)
    target, draft = folder / "target", folder / "draft"
    # The configs are fixed: one that named another checkpoint would send the check to the hub.
    for place, config in ((target, _SIZES), (draft, _DRAFTS[kind % len(_DRAFTS)])):
        place.mkdir(exist_ok=True)
        (place / "config.json").write_text(json.dumps(config))
    (draft / "model.safetensors").write_bytes(weights)
    (listing := draft / "model.safetensors.index.json").unlink(missing_ok=True)
    _compare(Checkpoint("draft", LocalFiles(draft)), weights)
    if kind & _INDEXED:
        listing.write_bytes(index)
    for written in (
        {"model": str(target), "drafters": {"d": {"model": str(draft)}}},
        {"model": str(draft), "drafters": {"d": {"method": "mtp"}}},
    ):
        for finding in plan_drafter(
            "m", Model.model_validate(written), "d", CheckpointCache()
        ).findings:
            assert_ours(ValueError(finding.message))
            finding.message.encode()


def _compare(checkpoint: Checkpoint, weights: bytes) -> None:
    try:
        tensors = dict(safetensors.deserialize(weights))
    except safetensors.SafetensorError:
        with suppress(Unreadable):
            checkpoint.find_tensor(bool)
        return
    for name, entry in tensors.items():
        expected = Tensor(name, entry["dtype"], tuple(entry["shape"]))
        assert checkpoint.find_tensor(lambda found, name=name: found == name) == expected
    assert checkpoint.find_tensor(lambda name: name not in tensors) is None
