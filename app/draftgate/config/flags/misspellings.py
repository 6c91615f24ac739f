"""Options and drafters' keys that the engine's vLLM would refuse, found before it is imported."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from draftgate.config.files import Document, Place
from draftgate.config.flags.names import all_options, as_flag, meanings
from draftgate.config.flags.parse import OWN_OPTIONS
from draftgate.config.flags.refused import REFUSED
from draftgate.config.schema import Config, Drafter, Model
from draftgate.config.vllm.facts import TargetVllm, Value, known, target_vllm
from draftgate.config.vllm.plugins import Addition
from draftgate.errors import ConfigError, nearest

_TRUTHS = ("true", "false")
_CLOSE = 0.7
_SLIP = 0.85
"""A name this like a known one is a slip, and no plugin's own."""
_MOST_LISTED = 20
_NUMBERS = {"int": (int, "a whole number"), "float": (float, "a number")}


@dataclass(frozen=True)
class Fault:
    message: str
    unless: Addition | None = None
    """What a plugin would have to add to make it right."""


def refuse_misspellings(config: Config, document: Document, own: Collection[str]) -> None:
    """`own` are the command's flags. The check warns of what a newer vLLM may take."""
    problems = []
    for name, model in config.models.items():
        for place, key, fault in _faults(name, model, document, (*own, *OWN_OPTIONS)):
            where = document.locate((*place, key)) if document.has((*place, key)) else ""
            problems.append(f"{where}{'.'.join(place)}: {fault}" if where else fault)
    if problems:
        raise ConfigError("\n".join(dict.fromkeys(problems)))


def _faults(
    name: str, model: Model, document: Document, own: Collection[str]
) -> Iterator[tuple[Place, str, str]]:
    def in_options(
        place: Place, options: Mapping[str, Any], vllm: TargetVllm
    ) -> Iterator[tuple[Place, str, str]]:
        for key, value in options.items():
            as_flag = not document.has((*place, key))
            fault = option_fault(vllm, key, value, own if as_flag else None)
            if fault and not vllm.doubt(fault.unless):
                yield place, key, fault.message

    place = ("models", name)
    yield from in_options((*place, "engine"), model.engine, target_vllm(model.env))
    for drafter, declared in model.drafters.items():
        vllm, named = target_vllm(model.environment(drafter)), (*place, "drafters", drafter)
        inner: Place = named if document.has(named) else (*place, "drafter")
        # A drafter for another version may be declared, as long as it is not selected.
        options = {k: v for k, v in declared.engine.items() if not _is_elsewhere(k, vllm)}
        yield from in_options((*inner, "engine"), options, vllm)
        for key, value in declared.vllm_keys.items():
            if not any(key in facts.keys for facts in known()) and vllm.is_certain:
                yield inner, key, str(key_fault(vllm, key, value))


def _is_elsewhere(option: str, vllm: TargetVllm) -> bool:
    return option in all_options() and option not in vllm.facts.options


def option_fault(
    vllm: TargetVllm, name: str, value: Any, own: Collection[str] | None = None
) -> Fault | None:
    """With `own`, our flags, it is spoken of as a flag. Its value may be secret."""

    def shown(name: str) -> str:
        return f"'{name}'" if own is None else as_flag(name)

    if name in REFUSED:
        return None
    if option := vllm.facts.options.get(name):
        fault = _value_fault(option, value)
        if fault is None:
            return None
        is_choice = bool(option.choices) and value is not True
        return Fault(f"{shown(name)} {fault}.", "choice" if is_choice else None)
    if having := [facts.version for facts in known() if name in facts.options]:
        remedy = f"Remove it, or use vLLM {having[-1]}."
        return Fault(f"{vllm.name} has no option {shown(name)}. {remedy}", "option")
    if len(meant := [shown(each.name) for each in meanings(name, own or ())]) > 1:
        more = ", …" * (len(meant) > 5)
        return Fault(f"{shown(name)} could be {', '.join(meant[:5])}{more}. Write it out.")
    shorts = {short: each for each, it in vllm.facts.options.items() for short in it.short}
    names = [*vllm.facts.options, *(own or ())]
    close = shorts.get(name) or nearest(name, names, _CLOSE)
    is_slip = name in shorts or nearest(name, names, _SLIP)
    advice = f"Did you mean {shown(close)}?" if close else "See `vllm serve --help`."
    return Fault(
        f"{vllm.name} has no option {shown(name)}. {advice}", None if is_slip else "option"
    )


def key_fault(vllm: TargetVllm, key: str, value: Any) -> str | None:
    if wanted := vllm.facts.keys.get(key):
        fault = None if value is None else _key_value_fault(wanted, value)
        return fault and f"'{key}' {fault}."
    if having := [facts.version for facts in known() if key in facts.keys]:
        remedy = "Download it and give it as `model`" if key == "subfolder" else "Remove it"
        return f"{vllm.name} has no drafter's key '{key}'. {remedy}, or use vLLM {having[-1]}."
    close = nearest(key, [*vllm.facts.keys, *Drafter.model_fields], _CLOSE)
    advice = f"Did you mean '{close}'?" if close else "Remove it."
    if key in all_options():
        advice = "It is an option of the engine: move it under `engine:`."
    return f"{vllm.name} has no drafter's key '{key}'. {advice}"


def _value_fault(option: Value, value: Any) -> str | None:
    if option.values == "0":
        return None if str(value).lower() in _TRUTHS else "is a switch: give true or false"
    if value is True:
        return None if option.values in ("?", "*") else "needs a value"
    many = isinstance(value, list) and option.values != "1"
    faults = (_word_fault(option, str(item)) for item in (value if many else [value]))
    return next(filter(None, faults), None)


def _key_value_fault(wanted: Value, value: Any) -> str | None:
    if wanted.type == "bool":
        is_truth = str(value).lower() in (*_TRUTHS, "0", "1", "yes", "no", "on", "off")
        return None if is_truth else "is a switch: give true or false"
    if wanted.choices and wanted.type != "text" and value not in wanted.choices:
        return _choices(wanted, str(value))
    whole = isinstance(value, float) and value.is_integer()
    return _word_fault(wanted, str(int(value) if whole else value))


def _choices(wanted: Value, word: str) -> str:
    close = len(wanted.choices) > _MOST_LISTED and nearest(word, wanted.choices, _SLIP)
    return (
        f"has no such choice: perhaps {close}"
        if close
        else f"takes one of {', '.join(wanted.choices)}"
    )


def _word_fault(wanted: Value, word: str) -> str | None:
    def folded(text: str) -> str:
        return text.lower().replace("-", "_")

    # As lenient as any of vLLM's own readers: it has the last word.
    choices = set(map(folded, wanted.choices))
    if choices and word and not set(folded(word).split(",")) <= choices:
        return _choices(wanted, word)
    if wanted.type not in _NUMBERS:
        return None
    kind, what = _NUMBERS[wanted.type]
    try:
        number = kind(word)
    except ValueError:
        return f"takes {what}"
    too_low = wanted.minimum is not None and number < wanted.minimum
    return f"takes {what} from {wanted.minimum:g}" if too_low else None
