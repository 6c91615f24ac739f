"""What a reload did or would do, as the admin routes give it."""

from typing import Literal

from pydantic import BaseModel

from draftgate.supervisor.reload.plan import Action

ReloadOutcome = Literal["planned", "running", "done", "failed"]


class ModelChange(BaseModel):
    name: str
    action: Action
    changed: list[str]
    """Its keys that differ, and `weights` where a local checkpoint was replaced."""
    error: str | None = None


class ReloadReport(BaseModel):
    outcome: ReloadOutcome
    time: float
    error: str | None = None
    models: list[ModelChange] = []
    applied: list[str] = []
    """The server's settings that change at once."""
    needs_restart: list[str] = []
    overruled: list[str] = []
    """The file's settings that a flag or a variable beats."""
