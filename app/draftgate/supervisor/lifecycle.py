"""The states of a model, and which may follow which."""

from typing import Literal

State = Literal["starting", "ready", "draining", "swapping", "restarting", "failed", "stopped"]

NEXT: dict[State, tuple[State, ...]] = {
    "starting": ("ready", "failed", "stopped"),
    "ready": ("draining", "restarting", "stopped"),
    "draining": ("ready", "swapping", "stopped"),
    "swapping": ("ready", "failed", "stopped"),
    "restarting": ("ready", "failed", "stopped"),
    "failed": ("swapping", "stopped"),
    "stopped": (),
}


class IllegalChange(RuntimeError):
    """A fault in draftgate itself."""


def check_change(name: str, state: State, new: State) -> None:
    if new not in NEXT[state]:
        expected = " or ".join(map(repr, NEXT[state])) or "no change"
        raise IllegalChange(f"{name} is '{state}': expected {expected}, but got '{new}'")
