"""The proposal lengths that a drafter's method and checkpoint suggest, and those they rule out."""

from dataclasses import dataclass

from draftgate.config.fields import MAX_LENGTH
from draftgate.config.schema import Drafter
from draftgate.drafters.checkpoints import formats
from draftgate.drafters.checkpoints.checkpoint import Checkpoint
from draftgate.drafters.findings import Report
from draftgate.drafters.methods import describe
from draftgate.speculation.setting import AUTO, Setting

_LONGEST_DFLY = 16


@dataclass(frozen=True)
class Lengths:
    default: int
    candidates: tuple[int, ...]


def spread(largest: int) -> tuple[int, ...]:
    """Up to five lengths that end at `largest`. A GPU captures graphs for each."""
    if largest <= 5:
        return tuple(range(1, largest + 1))
    # With the verified token, these fill steps of 2, 4, 8, 12 and 16 tokens.
    usual = (1, 3, 5) if largest < 11 else (3, 7, 11, 15)
    return (*(length for length in usual if length < largest), largest)


def choose_lengths(declared: Drafter, method: str, draft: Checkpoint | None) -> Lengths:
    own, usual = _own_lengths(method, draft)
    if scheduled := _largest_scheduled(declared):
        own, usual = scheduled, (scheduled,)
    length = declared.num_speculative_tokens
    candidates = declared.candidate_lengths or ((0, *usual) if length == AUTO else ())
    setting = Setting.decide(length, own, candidates)
    return Lengths(setting.default, setting.candidates)


def longest_length(declared: Drafter, lengths: Lengths) -> int:
    """The length that vLLM is set up for, or 0 where that is left to vLLM."""
    setting = Setting(declared.num_speculative_tokens, lengths.default, lengths.candidates)
    return setting.longest or 0


def check_lengths(
    declared: Drafter, lengths: Lengths, method: str, draft: Checkpoint | None, report: Report
) -> None:
    largest = longest_length(declared, lengths)
    if draft is None or not largest:
        return
    layers = formats.mtp_layers(draft) if method == "mtp" else None
    if layers and largest > layers and largest % layers:
        below = largest - largest % layers
        report.error(
            f"with {layers} MTP layers, vLLM takes a length above {layers} only if it is a "
            f"multiple of that, and {largest} is not. Use {below} or {below + layers}."
        )
    trained = formats.trained_length(draft, method) if describe(method).block else None
    if trained and largest != trained and draft.architecture == "Qwen3OmniDSparkModel":
        report.error(f"vLLM runs this drafter only at length {trained}, not {largest}. Use that.")
    elif method == "dfly" and largest > _LONGEST_DFLY:
        report.error(f"vLLM runs DFly at lengths up to {_LONGEST_DFLY}, not {largest}. Lower it.")
    elif trained and largest > trained:
        report.warning(
            f"length {largest} is beyond the {trained} tokens that this checkpoint was trained to "
            f"draft. The extra ones are seldom accepted: prefer {trained} or fewer."
        )


def _own_lengths(method: str, draft: Checkpoint | None) -> tuple[int, tuple[int, ...]]:
    known = describe(method)
    if draft is None:
        return known.default, known.lengths
    stated = formats.stated_length(draft)
    if known.block and (trained := formats.trained_length(draft, method)):
        trained = min(trained, MAX_LENGTH)
        own = min(stated or trained, trained)
        return own, _including(own, spread(trained))
    # Where each position has a layer or a head of its own, their number is the limit.
    heads = formats.mtp_layers(draft) if method == "mtp" else draft.count("n_predict")
    if heads and heads > 1:
        heads = min(heads, MAX_LENGTH)
        return heads, spread(heads)
    own = min(stated or known.default, MAX_LENGTH)
    return own, _including(own, known.lengths)


def _including(length: int, lengths: tuple[int, ...]) -> tuple[int, ...]:
    """`lengths` with `length` among them, still five at most and with the largest kept."""
    if length in lengths:
        return lengths
    kept = set(lengths)
    if len(kept) == 5:
        kept.remove(min(lengths[:-1], key=lambda other: abs(other - length)))
    return tuple(sorted({*kept, length}))


def _largest_scheduled(declared: Drafter) -> int:
    """vLLM's own schedule needs a length that covers its every row."""
    rows = declared.vllm_keys.get("num_speculative_tokens_per_batch_size")
    rows = rows if isinstance(rows, list | tuple) else ()
    last = (row[-1] for row in rows if isinstance(row, list | tuple) and row)
    return max((length for length in last if type(length) is int and length > 0), default=0)
