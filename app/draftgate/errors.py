"""Errors meant for the user. Only the command line turns them into an exit status."""

import difflib
from collections.abc import Iterable


class DraftgateError(Exception):
    """A check or a run failed. The message says what, where, and what to do."""

    exit_status = 1


class ConfigError(DraftgateError):
    """The command line, the config or an input file is wrong."""

    exit_status = 2


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` was most likely meant to be."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None
