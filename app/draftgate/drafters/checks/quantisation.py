"""MTP layers that a quantiser skipped, though the config does not say so."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase

from draftgate.drafters.checkpoints import formats
from draftgate.drafters.checkpoints.checkpoint import Checkpoint, Settings, Tensor

# Each quantiser has its own name for the modules that it left alone.
_SKIPPED = (
    *("ignore", "ignored_layers", "modules_to_not_convert", "exclude", "exclude_modules"),
    "llm_int8_skip_modules",
)
# For these, vLLM reads from the weights which modules are quantised.
_SELF_DESCRIBING = ("gptq", "awq", "auto-round", "bitsandbytes")
_PROJECTIONS = ("down_proj", "w2", "o_proj")
_QUANTISED = r"[._](weight_packed|qweight|weight_scale(_inv)?|scales?)$"


def unquantised_mtp(checkpoint: Checkpoint) -> Tensor | None:
    """An MTP matrix in full precision whose like in the model's own layers is quantised."""
    config = quantisation_of(checkpoint)
    if not config.values or config.word("quant_method").lower() in _SELF_DESCRIBING:
        return None
    is_mtp = formats.mtp_test(checkpoint)
    for module in _PROJECTIONS:

        def is_covered(name: str, module: str = module) -> bool:
            # Fused experts' tensors have no `.weight`.
            owner = name.removesuffix(".weight")
            return owner.endswith(f".{module}") and is_mtp(name) and _covers(config, owner)

        def is_quantised(name: str, module: str = module) -> bool:
            return bool(re.search(rf"\.{module}{_QUANTISED}", name)) and not is_mtp(name)

        tensor = checkpoint.find_tensor(is_covered)
        is_plain = tensor and tensor.dtype in ("BF16", "F16", "F32")
        if is_plain and checkpoint.find_tensor(is_quantised):
            return tensor
    return None


def quantisation_of(checkpoint: Checkpoint) -> Settings:
    for section in (checkpoint.config, checkpoint.text):
        if (config := section.section("quantization_config")).values:
            return config
    return checkpoint.settings_in("hf_quant_config.json").section("quantization")  # ModelOpt's


def _covers(config: Settings, module: str) -> bool:
    is_strict = config.word("quant_method").lower() == "compressed-tensors"
    skipped = (entry for key in _SKIPPED for entry in _texts(config.get(key)))
    if any(_names(entry, module, is_strict) for entry in skipped):
        return False
    groups = config.section("config_groups")
    targets = [t for name in groups.values for t in _texts(groups.section(name).get("targets"))]
    # A target in capitals is a class, such as Linear.
    return not targets or any(t[:1].isupper() or _names(t, module, is_strict) for t in targets)


def _names(entry: str, module: str, is_strict: bool) -> bool:
    if entry.startswith("re:"):
        with suppress(re.error, RecursionError, OverflowError):
            return bool(re.match(entry.removeprefix("re:"), module[:200]))
    if is_strict:
        return entry == module
    return f".{entry.strip('.')}." in f".{module}." or fnmatchcase(module, entry)


def _texts(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
