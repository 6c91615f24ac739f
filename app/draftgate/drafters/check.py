"""The whole check of a config."""

from draftgate.config.schema import Config
from draftgate.drafters.devices import check_devices
from draftgate.drafters.findings import Finding
from draftgate.drafters.plan import plan_drafter


def check_config(config: Config) -> list[Finding]:
    findings = []
    for name, model in config.models.items():
        for drafter in model.drafters:
            findings += plan_drafter(name, model, drafter).findings
    return [*findings, *check_devices(config)]
