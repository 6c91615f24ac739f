"""A request's route and id."""

import os
import re

from starlette.types import Scope

_USABLE_ID = re.compile(rb"[!-~]{1,128}")


def route_path(scope: Scope) -> str:
    """The path without the prefix that a proxy may have left on."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if root and path.startswith(f"{root}/") else path


def request_id(scope: Scope) -> str:
    """The client's own if it is usable, or else one that is made on the first call."""
    state = scope.setdefault("state", {})
    if "request_id" not in state:
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        usable = state["request_id_given"] = bool(_USABLE_ID.fullmatch(given))
        state["request_id"] = given.decode() if usable else os.urandom(16).hex()
    return str(state["request_id"])
