"""An engine's failure in an operator's words: what happened, and what to try."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from draftgate.config.schema import NONE
from draftgate.drafters.findings import UNREAD, Finding
from draftgate.supervisor import logs
from draftgate.supervisor.starter import Choice, StartError

_NOT_FOUND = re.compile(r"[\w.]*(OSError|NotFoundError)")


@dataclass(frozen=True)
class Incident:
    summary: str
    error: StartError
    time: float = field(default_factory=time.time)


def in_service(error: StartError, drafter: str) -> Incident:
    did = "stopped making progress" if error.fault.reason == "stall" else "crashed"
    return Incident(f"The engine {did} while serving {_with(drafter)}.", error)


def at_start(error: StartError, target: str, choice: Choice, doubts: Iterable[Finding]) -> Incident:
    """`doubts` are the check's findings about the target."""
    advice = _advice(error, target, choice, [*doubts, *choice.plan.findings])
    advised = StartError(error.fault, error.engine_log, advice)
    return Incident(f"The engine could not start {_with(choice.drafter)}.", advised)


def _advice(error: StartError, target: str, choice: Choice, findings: list[Finding]) -> str | None:
    speculation, cause = choice.plan.speculation, error.fault.cause
    if error.fault.bad_config or error.fault.by_host or error.fault.reason == "stall":
        return None  # These name their own remedy.
    checkpoint = speculation and speculation.vllm_config.get("model")
    # transformers blames the network for a mistyped name, where the check has the hub's answer.
    if _NOT_FOUND.match(cause) or any(name in cause for name in (target, checkpoint) if name):
        for finding in findings:
            if finding.message.startswith(UNREAD):
                return f"Likely cause: {finding.message.removeprefix(UNREAD)}"
    if not speculation or not speculation.learned:
        return None
    drafter = f"the drafter '{choice.drafter}'" + (f" ({checkpoint})" if checkpoint else "")
    if "memory" in cause.lower():
        return "The drafter takes memory too. Lower max_model_len, or give it shorter candidates."
    if error.engine_log and logs.failed_in_drafter(error.engine_log):
        return (
            f"It failed in {drafter}: download or copy it again, or see `draftgate recipes` for "
            "one that fits. To serve without it, add `--drafter none`."
        )
    if cause.startswith("vLLM refused"):
        return None  # It names the option.
    return f"Try `--drafter none`, to see whether {drafter} is the cause."


def _with(drafter: str) -> str:
    return "with no drafter" if drafter == NONE else f"with the drafter '{drafter}'"
