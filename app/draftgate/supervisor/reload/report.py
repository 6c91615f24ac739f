"""What a reload did or would do, as the admin routes give it."""

from typing import Literal

from pydantic import BaseModel

from draftgate.supervisor.reload.step import Action

ReloadOutcome = Literal["planned", "running", "done", "failed"]


class ModelChange(BaseModel):
    name: str
    action: Action
    changed: list[str]
    """Its keys that differ; `name`; `weights` or `files` where local ones were replaced."""
    renamed_from: str | None = None
    error: str | None = None


class ReloadReport(BaseModel):
    outcome: ReloadOutcome
    time: float
    error: str | None = None
    serving: Literal["file", "before", "neither"] | None = None
    """Which state serves, once the reload has ended."""
    models: list[ModelChange] = []
    applied: list[str] = []
    """The server's settings that change at once, and `tenants`."""
    needs_restart: list[str] = []
    overruled: list[str] = []
    """The file's settings that a flag or a variable beats."""
    warnings: list[str] = []
