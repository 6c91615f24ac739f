"""The cache that each request holds for the longest proposal, whatever length is in use."""

import json
from dataclasses import dataclass

from draftgate.config.schema import AUTO, Drafter
from draftgate.drafters.devices import option_count
from draftgate.drafters.findings import Report
from draftgate.drafters.footprint import Footprint
from draftgate.drafters.lengths import Lengths, longest_length
from draftgate.drafters.methods import describe
from draftgate.drafters.resolve import Resolution

MIB, GIB = 2**20, 2**30
LARGE_FOR_A_REQUEST = 32 * MIB
"""Some 200 tokens of an 8B model's context."""
LARGE_FOR_A_BATCH = 8 * GIB
"""A tenth of an 80 GB GPU."""
USUAL_BATCH = 256
"""vLLM's `max_num_seqs` on small GPUs. On large ones it is 1024."""
SMALL_BATCH = 32
SHORT = 3
"""The least of the lengths that were mostly fastest in AMD's sweeps."""


@dataclass(frozen=True)
class Reserve:
    """What a request holds beyond what it would with no drafter, on each GPU."""

    states: int
    slots: int
    size: int

    @property
    def purpose(self) -> str:
        if self.states:
            return f"{self.states} more recurrent state{'s' * (self.states > 1)}"
        return f"{self.slots} tokens ahead"


def reserve(footprint: Footprint, method: str, length: int) -> Reserve:
    # A lookup drafter writes nothing ahead, and DFlash has one more query than draft tokens.
    slots = length + (method == "dflash") if describe(method).learned else 0
    size, states = slots * footprint.token_bytes(), 0
    # A rejected token cannot be taken out of a state, so one is kept after each. ReplaySSM replays.
    replays = str(footprint.engine.get("use_replayssm")).lower() == "true"
    if (plain := footprint.state_bytes(0)) and not replays:
        states = length
        size += (1 + length) * footprint.state_bytes(length) - plain
    return Reserve(states, slots, size)


def check_reserve(
    resolved: Resolution, declared: Drafter, lengths: Lengths, report: Report
) -> None:
    longest = longest_length(declared, lengths)
    if resolved.target is None or not longest:
        return
    footprint = Footprint(resolved.target.text, resolved.engine)
    held = reserve(footprint, resolved.method, longest)
    batch = option_count(resolved.engine, "max_num_seqs", USUAL_BATCH)
    if held.size < LARGE_FOR_A_REQUEST or held.size * batch <= LARGE_FOR_A_BATCH:
        return

    why = f"the longest candidate, {longest}, is paid for at every length:"
    sentences = [
        why if lengths.candidates else f"at length {longest},",
        f"each request holds {_amount(held.size)} of each GPU's KV cache for {held.purpose}, so a "
        f"batch of {batch} would need {_amount(held.size * batch)}. Requests that do not fit wait.",
    ]
    if shorter := _shorter(lengths, longest):
        left = reserve(footprint, resolved.method, shorter).size
        sentences.append(
            f"For {_amount(left)} a request, {_shortening(declared, lengths, shorter)}."
        )
    if fewer := min(batch // 2, SMALL_BATCH):
        sentences.append(
            f"To cap a batch at {_amount(held.size * fewer)}, lower max_num_seqs "
            f"(--max-num-seqs {fewer})."
        )
    # Lengths that the operator chose are no doubt, and must not nag from the status page.
    chosen = declared.num_speculative_tokens != AUTO or declared.candidate_lengths
    say = report.note if chosen else report.warning
    say(" ".join(sentences))


def _shorter(lengths: Lengths, longest: int) -> int:
    """A length to propose in place of `longest`, if possible a candidate. 0 if there is none."""
    limit = min(SHORT, longest - 1)
    return max((c for c in lengths.candidates if 0 < c <= limit), default=limit)


def _shortening(declared: Drafter, lengths: Lengths, shorter: int) -> str:
    fixed = f"num_speculative_tokens (--spec-tokens {shorter})"
    if not lengths.candidates:
        return f"lower {fixed}"
    kept = [*(c for c in lengths.candidates if c < shorter), shorter]
    keys, length = f"`candidate_lengths: {kept}`", declared.num_speculative_tokens
    if isinstance(length, int) and length > shorter:
        keys, length = f"{keys} and `num_speculative_tokens: {shorter}`", shorter
    # Beside --speculative-config the length defaults to vLLM's own, so even `auto` is spelled out.
    flags = (
        f"--spec-tokens {shorter if length is None else length} "
        f"--speculative-config '{json.dumps({'candidate_lengths': kept})}'"
    )
    # Declared candidates are paid for beside a fixed length too.
    return f"set {keys} ({flags})" + ("" if declared.candidate_lengths else f", or fix {fixed}")


def _amount(size: int) -> str:
    if size < GIB:
        return f"{size / MIB:.0f} MiB"
    return f"{size / GIB:,.0f} GiB" if size >= LARGE_FOR_A_BATCH else f"{size / GIB:.1f} GiB"
