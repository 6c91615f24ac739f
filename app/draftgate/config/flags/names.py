"""An option's one name, however vLLM lets it be spelled or cut short."""

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from draftgate.config.vllm.facts import Facts, Value, known, target_vllm


class Meaning(NamedTuple):
    name: str
    negated: bool = False


@functools.cache
def all_options() -> dict[str, Value]:
    """Of every known version."""
    return {name: option for facts in known() for name, option in facts.options.items()}


def meanings(written: str, own: Collection[str]) -> list[Meaning]:
    """One if it is known, and more if it is an ambiguous abbreviation. `own` are our options."""
    if written in own or written.removeprefix("no_") in own:
        return [Meaning(written.removeprefix("no_"), written.startswith("no_"))]
    if exact := _all_spellings().get(written):
        return [exact]
    # What abbreviates one of vLLM's options keeps that meaning beside ours.
    theirs = _starting(written, _spellings([target_vllm({}).facts]))
    if len(theirs) == 1:
        return theirs
    return _starting(written, {name: Meaning(name) for name in own} | _all_spellings())


def meaning(written: str, own: Collection[str] = ()) -> Meaning:
    """As it is written, unless it has exactly one."""
    found = meanings(written, own)
    return found[0] if len(found) == 1 else Meaning(written)


def spelled_out(written: str, value: object, own: Collection[str]) -> tuple[str, object]:
    """A key of a file, with its value."""
    name, negated = meaning(written, own)
    if not negated:
        return name, value
    truth = {"true": False, "false": True}.get(str(value).lower())
    return name, value if truth is None else truth


@functools.cache
def _all_spellings() -> dict[str, Meaning]:
    return _spellings(known())


def _spellings(versions: Iterable[Facts]) -> dict[str, Meaning]:
    options = [item for facts in versions for item in facts.options.items()]
    found = {other: Meaning(name) for name, option in options for other in option.aliases}
    found |= {other: Meaning(name, True) for name, option in options for other in option.negations}
    return found | {name: Meaning(name) for name, _ in options}


def _starting(written: str, spellings: dict[str, Meaning]) -> list[Meaning]:
    return sorted({each for name, each in spellings.items() if name.startswith(written or " ")})


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
