"""What a draft checkpoint is, read from its content: plain, z-lab, DeepSpec or speculators."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from draftgate.drafters.checkpoints.checkpoint import Checkpoint, Settings, Tensor
from draftgate.drafters.checkpoints.files import Unreadable

_SPECULATORS = {"dflash2": "dflash", "dspine": "dflash", "peagle": "eagle3"}
_MODEL_TYPES = {
    "gemma4_assistant": "gemma4_mtp",
    "gemma4_unified_assistant": "gemma4_mtp",
    "muse_glimmer_assistant": "dflash",
    "medusa": "medusa",
    "mlp_speculator": "mlp_speculator",
}
# The first match wins: DSpark extends DFlash, and both borrow keys from EAGLE-3.
_ARCHITECTURES = {
    "Gemma4.*Assistant": "gemma4_mtp",
    "DSpark": "dspark",
    "DFlash|XPress|LiLiCorr|DSpine": "dflash",
    "Eagle3": "eagle3",
    "^Eagle(?!2_5).*(ForCausalLM|MTPModel)$": "eagle",
}
_KEYS = {
    "markov_rank": "dspark",
    "dflash_config": "dflash",
    "draft_vocab_size": "eagle3",
    "eagle_aux_hidden_state_layer_ids": "eagle3",
    "medusa_num_heads": "medusa",
}
_TENSORS = {
    r"markov_head\.": "dspark",
    r"^(model\.)?hidden_norm\.": "dflash",
    r"^(model\.)?(midlayer|layers\.0)\.hidden_norm\.": "eagle3",
    r"^(model\.)?fc\.": "eagle",
}
_MTP_KEYS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
    "num_mtp_layers",
)
# Families for which vLLM assumes MTP layers when the config counts none.
_MTP_IMPLIED = re.compile(
    "qwen3_next|mimo_?v2|longcat_flash|step3p[57]|step5|minimax_m3|dots3_note|exaone(4_5|_moe)"
    "|radiombart",
    re.IGNORECASE,
)
# No published head has more layers than this, so a deeper checkpoint is a whole model.
_DEEPEST_HEAD = 8


@dataclass(frozen=True)
class Kind:
    method: str
    evidence: str
    certain: bool = True


@dataclass(frozen=True)
class Taps:
    """The target's layers that a drafter reads."""

    key: str
    written: tuple[int, ...]
    offset: int
    """What vLLM adds, to count 0 as the embeddings."""


def identify(draft: Checkpoint) -> Kind:
    if kind := declared_kind(draft):
        return kind
    if draft.config.get("dspark_block_size"):
        return Kind("dspark", "its config has dspark_block_size", certain=False)
    if mtp_layers(draft):
        return Kind("mtp", "it has MTP layers, and vLLM would load those alone")
    whole = "it is a whole language model"
    if (draft.count("num_hidden_layers") or 0) > _DEEPEST_HEAD:
        return Kind("draft_model", whole)
    with suppress(Unreadable):
        for pattern, method in _TENSORS.items():
            if tensor := draft.find_tensor(re.compile(pattern).search):
                return Kind(method, f"it holds the tensor {tensor.name}")
        return Kind("draft_model", whole)
    return Kind("draft_model", "its config has no mark of a drafter", certain=False)


def declared_kind(checkpoint: Checkpoint) -> Kind | None:
    """The kind of drafter that the config alone shows, if it is a drafter's."""
    config = checkpoint.config
    if named := algorithm(checkpoint):
        return Kind(_SPECULATORS.get(named, named), f"its algorithm is {named}")
    if (model_type := config.word("model_type")) in _MODEL_TYPES:
        return Kind(_MODEL_TYPES[model_type], f"its model_type is {model_type}")
    for pattern, method in _ARCHITECTURES.items():
        if re.search(pattern, checkpoint.architecture):
            return Kind(method, f"its architecture is {checkpoint.architecture}")
    for key, method in _KEYS.items():
        if config.get(key):
            return Kind(method, f"its config has {key}", certain=False)
    return None


def speculators(checkpoint: Checkpoint) -> Settings:
    return checkpoint.config.section("speculators_config")


def algorithm(checkpoint: Checkpoint) -> str:
    named = checkpoint.config.word("speculators_model_type")
    return named or speculators(checkpoint).word("algorithm")


def named_target(draft: Checkpoint) -> str:
    return speculators(draft).section("verifier").word("name_or_path")


def stated_length(draft: Checkpoint) -> int | None:
    proposals = speculators(draft).get("proposal_methods")
    if isinstance(proposals, list) and proposals and isinstance(proposals[0], dict):
        return Settings(proposals[0]).count("speculative_tokens") or None
    return None


def trained_length(draft: Checkpoint, method: str) -> int | None:
    """The most tokens that a block drafter was trained to propose."""
    config, nested = draft.config, draft.config.section("dflash_config")
    block = nested.count("block_size") or draft.count("block_size")
    block = block or draft.count("dspark_block_size")
    block = draft.count("dfly_block_size") if method == "dfly" else block
    if not block:
        return None
    # The block's first place holds the last verified token, and gives a draft only if sampled.
    usual = method == "dspark" and not speculators(draft).values
    flags = (nested.get("sample_from_anchor"), config.get("sample_from_anchor"), usual)
    from_anchor = next(flag for flag in flags if flag is not None)
    return max(block if from_anchor else block - 1, 1)


def read_width(draft: Checkpoint, method: str) -> int | None:
    """The width of the hidden states that the drafter takes from its target."""
    if method == "gemma4_mtp":
        return draft.count("backbone_hidden_size")
    return draft.count("target_hidden_size") or draft.count("hidden_size")


def taps(draft: Checkpoint) -> Taps | None:
    """The taps, looked for in vLLM's order."""
    for key, offset in (
        ("eagle_aux_hidden_state_layer_ids", 0),
        ("aux_hidden_state_layer_ids", 0),
        ("dflash_config.target_layer_ids", 1),
        ("dspark_target_layer_ids", int(draft.config.word("model_type") != "deepseek_v41")),
        ("target_layer_ids", 1),
        ("dflash_config.layer_ids", 0),
        ("eagle_config.layer_ids", 0),
        ("eagle_config.eagle_aux_hidden_state_layer_ids", 0),
    ):
        section, _, name = key.rpartition(".")
        for settings in (draft.config, draft.text):
            if written := (settings.section(section) if section else settings).integers(name):
                return Taps(key, written, offset)
    return None


def uses_taps(draft: Checkpoint) -> bool:
    config = draft.config
    sections = (config, config.section("eagle_config"), config.section("dflash_config"))
    return all(section.get("use_aux_hidden_state") is not False for section in sections)


def fc(draft: Checkpoint) -> Tensor | None:
    """The matrix that merges the taps."""
    return draft.find_tensor(re.compile(r"(model\.|encoder\.)?fc\.weight").fullmatch)


def mtp_layers(checkpoint: Checkpoint) -> int | None:
    """The number of MTP layers, or None if the config does not say."""
    if checkpoint.architecture.startswith("MiMoV2"):
        return 1  # vLLM runs only the first, however many there are.
    family = f"{checkpoint.config.word('model_type')} {checkpoint.architecture}"
    for settings in (checkpoint.config, checkpoint.text, checkpoint.config.section("mtp_config")):
        for key in _MTP_KEYS:
            if (count := settings.count(key)) is not None:
                return count
    return 1 if _MTP_IMPLIED.search(family) else None


def mtp_tensor(checkpoint: Checkpoint) -> Tensor | None:
    return checkpoint.find_tensor(mtp_test(checkpoint))


def mtp_test(checkpoint: Checkpoint) -> Callable[[str], bool]:
    """Some families name their MTP tensors so; others number them on from the last layer."""
    depth = checkpoint.count("num_hidden_layers")
    named = re.compile(r"(^|[._])(mtp|nextn|eh_proj|extra_heads)([._]|$)")
    numbered = re.compile(r"(?:(?:model|language_model)\.)*layers\.([0-9]{1,9})\.")

    def is_mtp(name: str) -> bool:
        layer = numbered.match(name)
        return bool(named.search(name) or (layer and depth is not None and int(layer[1]) >= depth))

    return is_mtp
