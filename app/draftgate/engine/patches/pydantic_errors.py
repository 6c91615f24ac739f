"""Makes pydantic stop at the first bad item of a list or a mapping.

It would describe each of a million, in the loop that every request of the engine waits for.
"""

import functools
import inspect

from pydantic_core import core_schema


def fail_fast() -> None:
    """Before vLLM's request classes are defined."""
    for name in ("list_schema", "dict_schema", "set_schema", "tuple_schema"):
        build = getattr(core_schema, name)
        if "fail_fast" in inspect.signature(build).parameters:
            setattr(core_schema, name, functools.partial(build, fail_fast=True))
