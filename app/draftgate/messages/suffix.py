"""How `tune` lets the suffix drafter learn from some requests and not from others."""

SELECTIVE = "DRAFTGATE_SUFFIX_SELECTIVE"
"""With this variable set, an engine remembers only the requests that have `MARK` in their id."""
MARK = "remember"
