"""Whether copies from a request's text may replace a drafter's drafts, and how far they may go."""

from typing import NamedTuple

from draftgate.config.schema import Drafter
from draftgate.drafters.checkpoints import formats
from draftgate.drafters.checks.memory import Footprint
from draftgate.drafters.findings import Report
from draftgate.drafters.lengths import Lengths
from draftgate.drafters.methods import describe
from draftgate.drafters.source import Resolution
from draftgate.speculation.setting import AUTO, offered

FAR = 15
"""With the verified token, it fills a step of 16."""
_STEP_BY_STEP = ("mtp", "gemma4_mtp", "eagle3", "eagle", "draft_model")
_REPLACEABLE = (*_STEP_BY_STEP, "dflash", "dspark", "ngram", "suffix")


class Lookup(NamedTuple):
    """As in `Speculation`."""

    wanted: bool | None
    length: int
    no_copies: str | None

    @property
    def may_search(self) -> bool:
        return self.wanted is not False and not self.no_copies


def plan_lookup(
    resolved: Resolution, declared: Drafter, lengths: Lengths, report: Report
) -> Lookup:
    has_auto = AUTO in offered(lengths.candidates)
    wanted = declared.lookup
    if not describe(resolved.method).learned:
        if wanted:
            report.note(f"{resolved.method} is a lookup itself, so `lookup` changes nothing.")
        wanted = False
    elif wanted is None and not has_auto and declared.num_speculative_tokens != AUTO:
        wanted = False
    lookup = Lookup(wanted, 0, _obstacle(resolved))
    asked, longest = declared.lookup_length, max(lengths.candidates, default=0)
    if wanted and lookup.no_copies:
        report.warning(f"`lookup` does not apply: {lookup.no_copies}. Remove one of the two.")
    if not (lookup.may_search and has_auto):
        if asked:
            report.warning("`lookup_length` has no effect without lookup and `auto`. Remove it.")
        return lookup
    if asked and asked > longest and (reason := _why_no_further(resolved)):
        report.error(f"a lookup cannot draft beyond {longest}: {reason}. Remove `lookup_length`.")
        return lookup
    if asked and asked < longest:
        report.note(
            f"a lookup drafts as far as the longest candidate, {longest}, whatever `lookup_length` "
            "says. To draft less, shorten `candidate_lengths`."
        )
    if asked is None:
        asked = 0 if _why_no_further(resolved) or _is_dear_further(resolved) else FAR
    return lookup._replace(length=asked if asked > longest else 0)


def _obstacle(resolved: Resolution) -> str | None:
    keys, method = resolved.keys, resolved.method
    if method not in _REPLACEABLE:
        return f"draftgate does not replace the drafts of {method}"
    if keys.get("draft_sample_method", "greedy") != "greedy":
        return "with `draft_sample_method`, drafts are verified by the drafter's probabilities"
    if keys.get("enable_adaptive_verification"):
        return "`enable_adaptive_verification` trims drafts by the drafter's probabilities"
    if keys.get("rejection_sample_method") in ("synthetic", "fly"):
        return "with this `rejection_sample_method`, the answer depends on the drafts"
    if method == "mtp" and resolved.draft and (formats.mtp_layers(resolved.draft) or 0) > 1:
        return "a head of several MTP layers caches its own drafts, and takes them for accepted"
    return None


def _why_no_further(resolved: Resolution) -> str | None:
    if resolved.method not in _STEP_BY_STEP or resolved.keys.get("parallel_drafting"):
        return "vLLM would widen the block that this drafter drafts in one pass"
    return None


def _is_dear_further(resolved: Resolution) -> bool:
    """Each draft token costs a recurrent state, and latent attention's kernels take only a few."""
    if (target := resolved.target) is None:
        return True
    has_state = Footprint(target.text, resolved.engine).state_bytes(0) > 0
    return has_state or any(target.text.count(key) for key in ("kv_lora_rank", "index_topk"))
