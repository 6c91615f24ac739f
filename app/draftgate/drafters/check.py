"""The whole check of a config: every drafter of every model, and the GPUs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from draftgate.config.schema import NONE, Config, Model
from draftgate.drafters.checkpoint import Shelf
from draftgate.drafters.devices import check_devices
from draftgate.drafters.files import Unreadable
from draftgate.drafters.findings import Finding, Report
from draftgate.drafters.plan import Plan, check_target, plan_drafter
from draftgate.drafters.resolve import open_target


@dataclass(frozen=True)
class Survey:
    plans: dict[str, dict[str, Plan]]
    """By model, then by declared drafter."""
    findings: list[Finding]


def survey(config: Config) -> Survey:
    # In threads, so that a silent hub is waited for once and not once a model.
    with ThreadPoolExecutor(max_workers=8) as pool:
        surveys = list(pool.map(_survey_model, config.models, config.models.values()))
    return Survey(
        {name: plans for part in surveys for name, plans in part.plans.items()},
        [*(finding for part in surveys for finding in part.findings), *check_devices(config)],
    )


def _survey_model(name: str, model: Model) -> Survey:
    shelf, report = Shelf(), Report(f"models.{name}.model")
    try:
        check_target(open_target(model, model.drafter, shelf), report)
    except Unreadable as failure:
        report.unchecked(f"not checked: {failure}")
    plans = {drafter: plan_drafter(name, model, drafter, shelf) for drafter in model.drafters}
    ran = list(plans.values()) or [plan_drafter(name, model, NONE, shelf)]
    findings = [*report.findings, *(finding for plan in ran for finding in plan.findings)]
    return Survey({name: plans}, list(dict.fromkeys(findings)))
