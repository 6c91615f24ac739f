"""The variables of an engine's environment. Each of its interpreters imports this."""

import os

FOLDER_VARIABLE = "DRAFTGATE_ENGINE_FOLDER"
"""Where each of an engine's processes leaves its reports."""
INTERPRETER_VARIABLE = "DRAFTGATE_TRITON_INTERPRETER"
SELECTIVE = "DRAFTGATE_SUFFIX_SELECTIVE"
"""`tune` sets it. The suffix drafter then remembers only the requests with `MARK` in their id."""
MARK = "remember"


def interpreter_requested() -> bool:
    return os.environ.get(INTERPRETER_VARIABLE, "").lower() in ("1", "true", "yes")
