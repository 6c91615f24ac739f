"""What the tiny checkpoints must do, in plain Python. The weights are built from these tables.

A token is a byte. Each stands for a letter, and the target answers with the next letter of the
alphabet, for ever. A drafter knows the alphabet but for its holes: letters it always gets wrong.
"""

import string
from dataclasses import dataclass
from itertools import zip_longest

ALPHABET = string.ascii_lowercase
CYCLE = len(ALPHABET)
CHAT_PROMPT_END = "assistant\n"  # how the chat template ends every prompt

# Unevenly spaced, so that acceptance differs by position, and between drafters.
HOLES = {
    "mtp": "abdgkr",
    "gemma4_mtp": "cehnou",
    "eagle3": "dfghlv",
    "dflash": "bcfmo",
    "dspark": "eghks",
    "draft_model": "fhkp",
    "useless": ALPHABET,
}

# DFlash fills each place in its block from the token this far back, read from its KV cache.
DFLASH_REACH = 4

# No memory of other requests, and short matches, which the interpreter finds sooner.
SUFFIX_SETTINGS = {"suffix_decoding_max_cached_requests": 0, "suffix_decoding_max_tree_depth": 4}

# soft_target: the probability of each next letter, given the last.
SOFT_TABLE = {
    "a": {"a": 0.2, "b": 0.5, "c": 0.3},
    "b": {"a": 0.3, "b": 0.1, "c": 0.6},
    "c": {"a": 0.6, "b": 0.25, "c": 0.15},
}


def place(token):
    """The place in the alphabet that a token id stands for; a letter stands for itself."""
    return (token - ord("a")) % CYCLE


def letter(index):
    return ALPHABET[index % CYCLE]


def greedy_text(prompt, max_tokens):
    """Every target's greedy completion but soft_target's. For a chat, pass CHAT_PROMPT_END."""
    last = place(prompt.encode()[-1])
    return "".join(letter(last + step) for step in range(1, max_tokens + 1))


def soft_probabilities(text):
    """soft_target's distribution of the letter after `text`, at temperature 1."""
    return SOFT_TABLE["abc"[place(text.encode()[-1]) % 3]]


def guess(drafter, index):
    """The place that a drafter proposes when `index` is the right one."""
    return (index + CYCLE // 2 if letter(index) in HOLES[drafter] else index) % CYCLE


def suffix_proposal(tokens, length):
    """Suffix decoding on vLLM 0.35, under SUFFIX_SETTINGS.

    It copies what followed the latest longest match, and fills up with the last token.
    """
    found = b""
    for size in range(1, SUFFIX_SETTINGS["suffix_decoding_max_tree_depth"] + 1):
        start = tokens[:-1].rfind(tokens[-size:])
        if start >= 0:
            found = tokens[start + size :][:length]
    return found.ljust(length, tokens[-1:]).decode("latin-1")


def proposal(drafter, text, length):
    """The letters proposed after `text`. Those that follow a wrong one are unspecified."""
    tokens = text.encode()
    if drafter == "suffix":
        return suffix_proposal(tokens, length)
    if drafter == "dflash":
        if length > DFLASH_REACH or len(tokens) < DFLASH_REACH:
            raise ValueError(f"dflash needs length <= {DFLASH_REACH} <= tokens so far")
        aims = [place(token) + DFLASH_REACH for token in tokens[-DFLASH_REACH:][:length]]
    else:
        aims = [place(tokens[-1]) + step for step in range(1, length + 1)]
    return "".join(letter(guess(drafter, aim)) for aim in aims)


@dataclass(frozen=True)
class Counts:
    """Proposals verified, and their tokens by position. Counts of several requests add up."""

    drafts: int
    drafted: tuple[int, ...]
    accepted: tuple[int, ...]

    def __add__(self, other):
        return Counts(
            self.drafts + other.drafts,
            tuple(map(sum, zip_longest(self.drafted, other.drafted, fillvalue=0))),
            tuple(map(sum, zip_longest(self.accepted, other.accepted, fillvalue=0))),
        )

    @property
    def acceptance_rate(self):
        return sum(self.accepted) / sum(self.drafted)

    @property
    def mean_accepted_length(self):
        return 1 + sum(self.accepted) / self.drafts

    @property
    def position_rates(self):
        return [hit / tried for hit, tried in zip(self.accepted, self.drafted, strict=True)]


def expected_counts(drafter, prompts, max_tokens, length):
    """The counts for greedy completions of one prompt or several, at a fixed length above 0.

    As in vLLM, the last proposal is verified and counted whole, even past `max_tokens`.
    """
    drafts, accepted = 0, [0] * length
    for prompt in [prompts] if isinstance(prompts, str) else prompts:
        truth = greedy_text(prompt, max_tokens + length)
        done = 1  # the prefill gives one token and verifies nothing
        while done < max_tokens:
            drafts += 1
            for position, proposed in enumerate(proposal(drafter, prompt + truth[:done], length)):
                if proposed != truth[done]:
                    break
                accepted[position] += 1
                done += 1
            done += 1
    return Counts(drafts, (drafts,) * length, tuple(accepted))
