"""The one way in which a change to vLLM is made: its errors are caught, and its outcome is kept.

Each of an engine's processes adds its outcomes to one file in the engine's folder.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from draftgate.messages.variables import FOLDER_VARIABLE

FILE = "patches.jsonl"

logger = logging.getLogger("vllm.draftgate")


class Outcome(NamedTuple):
    name: str
    result: Literal["applied", "absent", "error"]
    """`absent`: this vLLM lacks something that the change works on."""
    cause: str = ""


_own: set[Outcome] = set()


def apply(name: str, change: Callable[..., bool | None], *args: Any) -> bool:
    """Whether it was made. `change` gives False if this set-up has no use for it."""
    try:
        if change(*args) is False:
            return False
    except (AttributeError, ImportError) as error:
        _keep(Outcome(name, "absent", f"there is no `{error.name}`" if error.name else str(error)))
        return False
    except Exception as error:
        if _keep(Outcome(name, "error", f"{type(error).__name__}: {error}")):
            logger.warning("draftgate's patch %s failed", name, exc_info=True)
        return False
    _keep(Outcome(name, "applied"))
    return True


def outcomes() -> set[Outcome]:
    """Of all the engine's processes on this node. They outlast a removal of the folder."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        for line in Path(os.environ[FOLDER_VARIABLE], FILE).read_bytes().splitlines():
            _own.add(Outcome(*json.loads(line)))
    return set(_own)


def _keep(outcome: Outcome) -> bool:
    """Whether it is news. A change that is made in every step may fail in every step."""
    if any(known[:2] == outcome[:2] for known in _own):
        return False
    _own.add(outcome)
    with (
        contextlib.suppress(OSError, KeyError),
        Path(os.environ[FOLDER_VARIABLE], FILE).open("ab") as file,
    ):
        file.write(json.dumps(outcome).encode() + b"\n")
    return True
