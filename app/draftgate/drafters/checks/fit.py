"""Whether a draft checkpoint fits its target. Only a certain mismatch is an error."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftgate.drafters.checkpoints import formats
from draftgate.drafters.checkpoints.checkpoint import Checkpoint, Settings, Tensor, base_name
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.checks.quantisation import unquantised_mtp
from draftgate.drafters.context import context_of, token_count
from draftgate.drafters.findings import Report
from draftgate.drafters.methods import describe
from draftgate.drafters.recipes import catalog

_MASK_KEYS = ("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id")


@dataclass(frozen=True)
class Pairing:
    method: str
    target: Checkpoint
    draft: Checkpoint
    options: dict[str, Any]
    """The engine's."""
    keys: dict[str, Any]
    """The drafter's `--speculative-config` keys."""

    @property
    def remedy(self) -> str:
        if recipe := catalog.for_target(self.target.source):
            return f"It was trained for another model: see `draftgate recipes {recipe.target}`."
        return "It was trained for another model: choose a drafter made for this one."


def check_fit(pair: Pairing, report: Report) -> None:
    if pair.method == "mtp":
        _check_mtp(pair, report)
    _check_limit(pair, report)
    if pair.draft is pair.target:
        return
    _check_context(pair, report)
    if pair.method == "draft_model":
        _check_same_vocabulary(pair, report)
    # Another width explains every other mismatch, so it is reported alone.
    elif _check_width(pair, report):
        _check_origin(pair, report)
        if describe(pair.method).taps and formats.uses_taps(pair.draft):
            _check_taps(pair, report)
        if describe(pair.method).block:
            _check_mask(pair, report)
        if pair.method == "gemma4_mtp":
            _check_assistant(pair, report)


def _check_width(pair: Pairing, report: Report) -> bool:
    reads, makes = formats.read_width(pair.draft, pair.method), pair.target.count("hidden_size")
    if not reads or not makes:
        silent = pair.target if reads else pair.draft
        report.unchecked(f"the config of {silent.source} has no whole number for hidden_size.")
    elif reads != makes:
        report.error(
            f"this checkpoint reads hidden states of width {reads}, but {pair.target.source} "
            f"makes {makes}. {pair.remedy}"
        )
        return False
    return True


def _check_same_vocabulary(pair: Pairing, report: Report) -> None:
    own, wanted = pair.draft.count("vocab_size"), pair.target.count("vocab_size")
    if not own or not wanted:
        silent = pair.target if own else pair.draft
        report.unchecked(f"the config of {silent.source} has no whole number for vocab_size.")
    elif own != wanted and not pair.keys.get("use_heterogeneous_vocab"):
        report.error(
            f"this draft model has a vocabulary of {own} tokens, but {pair.target.source} has "
            f"{wanted}. Choose a smaller model of the target's own family."
        )


def _check_origin(pair: Pairing, report: Report) -> None:
    """Signs that a drafter of the right width was trained for another target."""
    draft, target = pair.draft, pair.target
    family = target.config.word("model_type")
    if pair.method == "gemma4_mtp" and family and "gemma4" not in family.replace("_", ""):
        report.error(
            f"a Gemma 4 assistant reads a Gemma 4 model's KV cache, but {target.source} is "
            f"{family}. {pair.remedy}"
        )
    published = catalog.for_checkpoint(draft.source)
    named = formats.named_target(draft) or (published[0].target if published else "")
    own_names = (target.source, target.config.word("_name_or_path"))
    recipe = catalog.for_target(target.source)
    is_paired = recipe and any(each.model == draft.source for each in recipe.drafters)
    if named and not is_paired and base_name(named) not in map(base_name, own_names):
        report.warning(
            f"this checkpoint was trained for {named}, and the target is {target.source}. Unless "
            "that is a copy of it, expect few drafts to be accepted."
        )
    kinds = {
        checkpoint.text.word("model_type").removesuffix("_mtp") for checkpoint in (draft, target)
    }
    if pair.method == "mtp" and len(kinds - {""}) > 1:
        report.warning(
            "this MTP head and its target are of different model types: "
            f"{' and '.join(sorted(kinds))}. Make sure that it was trained for this model."
        )
    depth, taps = draft.count("num_target_layers"), formats.taps(draft)
    # Some DSpark checkpoints count their taps under this key.
    depth = None if taps and depth == len(taps.written) else depth
    for what, own, wanted in (
        ("layers", depth, target.count("num_hidden_layers")),
        ("tokens of vocabulary", draft.count("vocab_size"), target.count("vocab_size")),
    ):
        if own and wanted and own != wanted:
            report.warning(
                f"this checkpoint expects a target with {own} {what}, but {target.source} has "
                f"{wanted}. Make sure that it was trained for this model."
            )


def _check_taps(pair: Pairing, report: Report) -> None:
    depth, taps = pair.target.count("num_hidden_layers"), formats.taps(pair.draft)
    layers = pair.draft.count("num_hidden_layers")
    if taps is None and pair.method == "dflash" and layers not in (None, 3):
        # A config with no weights beside it may be one for training, which leaves the taps out.
        (report.error if _has_weights(pair.draft) else report.warning)(
            f"this checkpoint names no taps, so vLLM sizes `fc` for {layers}, one a layer, but "
            "sends 3 guessed ones and fails. Set dflash_config.target_layer_ids in its config.json."
        )
        return
    if depth:
        guess = (2, depth // 2, depth - 3)
        if taps is None:
            _check_guess(guess, depth, report)
        else:
            _check_range(pair, taps, depth, report)
            if (
                taps.key == "eagle_config.eagle_aux_hidden_state_layer_ids"
                and taps.written != guess
            ):
                report.warning(
                    f"Model Runner V2, the only one from vLLM 0.35, does not read {taps.key} "
                    f"{list(taps.written)} and guesses {list(guess)}. Copy the key to the top "
                    "level of the drafter's config.json."
                )
    _check_fc(pair, taps, report)


def _has_weights(draft: Checkpoint) -> bool:
    try:
        return formats.fc(draft) is not None
    except Unreadable:
        return False


def _check_guess(guess: tuple[int, ...], depth: int, report: Report) -> None:
    remedy = "the layers it was trained on as eagle_aux_hidden_state_layer_ids in its config.json."
    if len(set(guess)) < len(guess) or min(guess) < 0:
        report.error(
            f"this checkpoint names no taps, and vLLM's guess {list(guess)} is not three different "
            f"layers of a target with {depth}. Set {remedy}"
        )
    else:
        report.warning(
            f"this checkpoint names no taps, so vLLM will guess layers {list(guess)}. If few "
            f"drafts are accepted, set {remedy}"
        )


def _check_range(pair: Pairing, taps: formats.Taps, depth: int, report: Report) -> None:
    stated = f"{taps.key} is {list(taps.written)}"
    if not all(0 <= tap + taps.offset <= depth for tap in taps.written):
        report.error(
            f"a tap is out of range: {stated}, but {pair.target.source} has {depth} layers, so the "
            f"highest is {depth - taps.offset}. {pair.remedy}"
        )
    elif len(set(taps.written)) < len(taps.written):
        report.error(
            f"{stated}, but vLLM taps a layer once, so it would send {len(set(taps.written))} "
            f"states for {len(taps.written)}. Correct the list in the drafter's config.json."
        )
    elif list(taps.written) != sorted(taps.written):
        report.warning(f"{stated}, but vLLM sends the states in ascending order. Check the list.")


def _check_fc(pair: Pairing, taps: formats.Taps | None, report: Report) -> None:
    width, count = formats.read_width(pair.draft, pair.method), len(taps.written) if taps else 3
    try:
        fc = formats.fc(pair.draft)
    except Unreadable as failure:
        report.warning(f"the weights were not inspected, so `fc` is unchecked: {failure}")
        return
    if fc is None or not fc.is_plain_matrix:
        report.warning("`fc` is packed or has another name, so it was not compared with the taps.")
    elif width and fc.shape[1] != count * width:
        origin = taps.key if taps else "vLLM's guess"
        report.error(
            f"`fc` takes {fc.shape[1]} features, but {count} taps ({origin}) of width {width} "
            f"give {count * width}. Set the taps that it was trained on in its config.json."
        )


def _check_assistant(pair: Pairing, report: Report) -> None:
    try:
        projection = pair.draft.find_tensor(lambda name: name.endswith("pre_projection.weight"))
    except Unreadable as failure:
        report.warning(f"the weights were not inspected: {failure}")
        return
    if projection is None or not projection.is_plain_matrix:
        report.warning(
            "this assistant's `pre_projection` is quantised or missing. If few drafts are "
            "accepted, use the unquantised assistant."
        )


def _check_mask(pair: Pairing, report: Report) -> None:
    sections = (pair.draft.config.section("dflash_config"), pair.draft.config, pair.draft.text)
    if all(section.get(key) is None for section in sections for key in _MASK_KEYS):
        report.warning(
            "this checkpoint's config gives no mask_token_id, which vLLM needs to draft a block. "
            "Add the one that it was trained with."
        )


def _check_mtp(pair: Pairing, report: Report) -> None:
    holder, layers = pair.draft, formats.mtp_layers(pair.draft)
    tensor, unread = None, None
    try:
        tensor = formats.mtp_tensor(holder)
    except Unreadable as failure:
        unread = failure
    if layers is None and tensor:
        report.warning(
            f"the weights of {holder.source} hold {tensor.name}, but its config counts no MTP "
            "layers. vLLM may not load them."
        )
    elif not layers:
        recipe = catalog.for_target(holder.source)
        remedy = f"See `draftgate recipes {recipe.target}`" if recipe else "Choose another method"
        if "gemma4" in holder.config.word("model_type"):
            remedy = "Gemma 4 keeps MTP in a separate assistant checkpoint: give that as `model`"
        report.error(
            f"native MTP needs at least 1 MTP layer, but the config of {holder.source} has 0. "
            f"{remedy}."
        )
    elif unread:
        report.warning(f"the weights were not inspected for MTP tensors: {unread}")
    elif not tensor and pair.options.get("load_format") != "dummy":
        report.error(
            f"the config of {holder.source} has {layers} MTP layer{'s' * (layers > 1)}, but its "
            "weights hold no MTP tensors. Quantised copies often leave them out: use one that "
            "kept them, or choose another method."
        )
    elif plain := _unquantised_mtp(holder):
        report.warning(
            f"{plain.name} of {holder.source} is {plain.dtype}, but its quantization_config does "
            "not leave the MTP layers out, so vLLM loads them as quantised and few drafts or none "
            "are accepted. Add them to that config's list of skipped modules, as with "
            '`"ignore": ["re:mtp.*"]` for compressed-tensors.'
        )


def _unquantised_mtp(holder: Checkpoint) -> Tensor | None:
    with suppress(Unreadable):
        return unquantised_mtp(holder)
    return None


def _check_limit(pair: Pairing, report: Report) -> None:
    served = token_count(pair.options.get("max_model_len")) or context_of(pair.target)
    limit = Settings(pair.keys).count("max_model_len")
    if limit and limit > (most := min(served or limit, context_of(pair.draft) or limit)):
        report.unchecked(
            f"the drafter's max_model_len is {limit}, and vLLM refuses one above the context of "
            f"the target or the drafter, {most}. Lower it, or remove it."
        )


def _check_context(pair: Pairing, report: Report) -> None:
    own, served = context_of(pair.draft), token_count(pair.options.get("max_model_len"))
    served = served or context_of(pair.target)
    if own and served and own < served:
        report.warning(
            f"this checkpoint's context is {own} tokens, and the target's is {served}. Acceptance "
            f"may fall past {own}. If it has YaRN or no RoPE, vLLM 0.35+ lowers the engine's limit "
            "to it. Set max_model_len if shorter is enough."
        )
