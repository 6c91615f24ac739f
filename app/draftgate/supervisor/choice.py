"""The drafter that an engine is started with."""

from dataclasses import dataclass, replace

from draftgate.drafters.plan import Plan
from draftgate.speculation.setting import Length


@dataclass(frozen=True)
class Choice:
    drafter: str
    plan: Plan

    @property
    def method(self) -> str:
        return self.plan.speculation.method if self.plan.speculation else "none"

    def with_length(self, length: Length) -> "Choice":
        if not (speculation := self.plan.speculation):
            return self
        changed = speculation.model_copy(update={"length": length})
        return Choice(self.drafter, replace(self.plan, speculation=changed))
