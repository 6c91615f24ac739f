"""Whether a revision can take the place of the head that runs. Its weights are not read."""

from contextlib import suppress
from pathlib import Path

from draftgate.drafters.checkpoints import formats
from draftgate.drafters.checkpoints.checkpoint import Checkpoint, base_name
from draftgate.drafters.checkpoints.files import LocalFiles, Unreadable

_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "sliding_window"),
)
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_RESTART = "To serve it, make it the drafter's `model`, with a new folder for `updates`."


def files_of(revision: Path, head: Checkpoint | None, target: str) -> tuple[str, ...]:
    """Its files of weights. Raises `Unreadable` with the reason why it does not fit."""
    files = LocalFiles(revision)
    names = files.weight_files()
    if not names or not all((revision / name).is_file() for name in names):
        raise Unreadable("it has no safetensors files, and no other kind is read.")
    try:
        own_tensors = _tensors(new := Checkpoint(revision.name, files))
    except Unreadable as error:
        cause, *_advice = str(error).rsplit(". ", 1)  # That is for a checkpoint which a user names.
        raise Unreadable(cause) from error
    if named := formats.named_target(new):
        allowed = (target, formats.named_target(head) if head else named)
        if base_name(named) not in map(base_name, allowed):
            raise Unreadable(f"it was trained for {named}, and the model is {target}.")
    if head:
        _compare(_settings(new), _settings(head))
        running = None
        with suppress(Unreadable):  # The engine still finds a tensor that is missing.
            running = _tensors(head)
        _compare(own_tensors, running or own_tensors)
    return tuple(str(revision / name) for name in names)


def _compare(new: dict[str, object], running: dict[str, object]) -> None:
    for key in dict.fromkeys([*running, *new]):
        if new.get(key) != running.get(key):
            mine, theirs = (
                "absent" if each.get(key) is None else each[key] for each in (new, running)
            )
            raise Unreadable(
                f"it has another shape: {key} is {mine}, and in the running head {theirs}. "
                + _RESTART
            )


def _settings(head: Checkpoint) -> dict[str, object]:
    """All that vLLM builds a head by."""
    method, taps, text = formats.identify(head).method, formats.taps(head), head.text
    own = {**head.config.values, **head.config.section("dflash_config").values}
    rope = {
        **text.values,
        **text.section("rope_scaling").values,
        **text.section("rope_parameters").values,
    }
    return {
        "the method": method,
        **{key: head.count(key) for key in _SIZES},
        "draft_vocab_size": head.count("draft_vocab_size") or head.count("vocab_size"),
        "the tapped layers": taps and [tap + taps.offset for tap in taps.written],
        "the trained length": formats.trained_length(head, method),
        **{key: text.get(key) for key in ("rms_norm_eps", "hidden_act")},
        **{
            f"RoPE's {key}": rope.get(key)
            for key in ("rope_theta", "factor", "partial_rotary_factor")
        },
        "mask_token_id": own.get("mask_token_id"),
        **{key: bool(own.get(key)) for key in _SWITCHES},
    }


def _tensors(head: Checkpoint) -> dict[str, object]:
    """But for those that are not loaded."""
    return {
        tensor.name.removeprefix("model.").replace("midlayer.", "layers.0."): list(tensor.shape)
        for tensor in head.tensors()
        if not any(part in tensor.name for part in ("embed_tokens", "t2d"))
    }
