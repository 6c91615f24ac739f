"""What a check has to say."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from draftgate.drafters.checkpoints.files import Cause, Unreadable

Level = Literal["error", "warning", "note"]
UNREAD = "not checked: "
"""Begins the warning about a checkpoint that cannot be read."""


@dataclass(frozen=True)
class Finding:
    """An error is certain, a warning is a doubt, and a note says what was decided."""

    level: Level
    place: str
    message: str
    cause: Cause | None = None
    """Of a checkpoint that could not be read."""

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


@dataclass
class Report:
    """Collects the findings about one place in the config."""

    place: str
    findings: list[Finding] = field(default_factory=list)
    complete: bool = True
    """Whether all that decides the fit could be compared."""

    def error(self, message: str) -> None:
        self._add("error", message)

    def warning(self, message: str) -> None:
        self._add("warning", message)

    def unchecked(self, message: str) -> None:
        """A warning that leaves the fit unknown."""
        self.complete = False
        self.warning(message)

    def unread(self, failure: Unreadable) -> None:
        self.complete = False
        self._add("warning", f"{UNREAD}{failure}", failure.cause)

    def note(self, message: str) -> None:
        self._add("note", message)

    def _add(self, level: Level, message: str, cause: Cause | None = None) -> None:
        # Messages quote checkpoints, whose text must not reach a terminal as control codes.
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
        if (finding := Finding(level, self.place, shown, cause)) not in self.findings:
            self.findings.append(finding)


def errors_in(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(finding for finding in findings if finding.level == "error")
