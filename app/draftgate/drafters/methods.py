"""What each method needs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    title: str
    default: int
    """The proposal length where the checkpoint states none."""
    lengths: tuple[int, ...]
    """The candidates where the checkpoint sets no limit."""
    learned: bool = True
    taps: bool = False
    """Whether it reads the hidden states of several of the target's layers."""
    block: bool = False
    """Whether it drafts a block of a trained size in one pass."""
    needs_length: bool = False
    """Whether vLLM has no default length for it."""
    vllm_decides: bool = False
    """Whether `auto` leaves the length to vLLM, whose other defaults go with its own."""


# In AMD's sweeps, step-by-step drafters were fastest at 3 to 7, and block drafters mostly at 7.
_STEPS = (1, 2, 3, 5, 7)
_LOOKUP = (1, 2, 4, 8)

METHODS = {
    "mtp": Method("native MTP", 3, _STEPS),
    "gemma4_mtp": Method("Gemma 4 MTP", 3, _STEPS),
    "eagle3": Method("EAGLE-3", 3, _STEPS, taps=True, needs_length=True),
    "dflash": Method("DFlash", 7, (3, 7, 11, 15), taps=True, block=True, needs_length=True),
    "dspark": Method("DSpark", 7, (1, 3, 5, 7), taps=True, block=True),
    "ngram": Method("ngram", 4, _LOOKUP, learned=False, needs_length=True),
    "suffix": Method("suffix", 8, _LOOKUP, learned=False),
    "draft_model": Method("draft model", 3, (1, 2, 3, 5), needs_length=True),
}
# The lengths for vLLM's other methods, which pass through.
OTHERS = {
    "eagle": Method("EAGLE", 3, (1, 2, 3, 5)),
    "ngram_gpu": METHODS["ngram"],
    "medusa": Method("Medusa", 3, (1, 2, 3)),
    "mlp_speculator": Method("MLP speculator", 3, (1, 2, 3)),
    "dfly": Method("DFly", 3, (1, 2, 3), block=True),
    "extract_hidden_states": Method("extract_hidden_states", 1, (1,), learned=False),
    "single_forward": Method("single forward", 7, (7,), vllm_decides=True),
    "double_forward": Method("double forward", 15, (15,), vllm_decides=True),
    "custom_class": Method("custom class", 3, (1, 2, 3), learned=False),
}


def describe(method: str) -> Method:
    return METHODS.get(method) or OTHERS.get(method) or Method(method, 3, (1, 2, 3))


def canonical(method: str) -> str:
    """vLLM still takes a family's old name for MTP, such as `qwen3_next_mtp`."""
    if method == "[ngram]":
        return "ngram"
    return "mtp" if method.endswith("_mtp") and method not in METHODS else method


def vllm_name(method: str) -> str:
    return "mtp" if method == "gemma4_mtp" else method
