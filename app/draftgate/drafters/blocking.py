"""What the check's findings mean for a server: which stop its start, and which are only logged."""

import logging
from collections.abc import Iterable

from draftgate.config.schema import NONE
from draftgate.drafters.findings import Finding
from draftgate.drafters.plan import Plan
from draftgate.drafters.resolved import ResolvedConfig
from draftgate.errors import DraftgateError
from draftgate.host import installed, rocm

log = logging.getLogger(__name__)


def require_devices() -> None:
    if installed.is_rocm_build() and (problem := rocm.device_problem()):
        raise DraftgateError(problem)


def admit(resolved: ResolvedConfig, *, skip_check: bool) -> None:
    """Raises unless the selected drafters may start."""
    blocking = _sift(resolved.device_findings, waived=skip_check)
    for each in resolved.models.values():
        selected = each.model.drafter
        plan = each.plans[selected]
        # vLLM has the last word on the target, but only after its import.
        _sift((f for f in each.target_findings if f not in plan.findings), waived=True)
        blocking += _sift(plan.findings, waived=skip_check and can_run(selected, plan))
        for drafter, other in each.declared_plans.items():
            for error in other.errors if drafter != selected else ():
                log.warning("%s (not selected, so it does not stop the start)", error)
    if blocking:
        override = "" if skip_check else "\nIf the check is wrong, add --skip-check."
        raise DraftgateError("the check failed.\n" + "\n".join(map(str, blocking)) + override)


def can_run(drafter: str, plan: Plan) -> bool:
    """Whether its errors leave something that `--skip-check` could start."""
    return drafter == NONE or plan.speculation is not None


def _sift(findings: Iterable[Finding], *, waived: bool) -> list[Finding]:
    """Logs those that do not stop the start, and returns those that do."""
    blocking = []
    for finding in findings:
        if finding.level == "error" and not waived:
            blocking.append(finding)
        else:
            log.log(logging.INFO if finding.level == "note" else logging.WARNING, "%s", finding)
    return blocking
