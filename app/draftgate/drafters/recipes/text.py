"""Recipes written out: as a list to read, and as a config to serve."""

import json
import shlex
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from draftgate.drafters.methods import describe
from draftgate.drafters.recipes.catalog import WITHHELD, Published, Recipe, catalog, vllms_book

_WIDTH = 100


def listing(recipes: Iterable[Recipe]) -> str:
    recipes = list(recipes)
    blocks = ["\n".join(_target_lines(recipe)) for recipe in recipes]
    distinct = dict.fromkeys(credit for recipe in recipes for credit in _credits(recipe))
    credits = (textwrap.fill(credit, _WIDTH) for credit in distinct)
    return "\n\n".join([*blocks, *credits])


def overview(recipes: Iterable[Recipe]) -> str:
    """A line for each."""
    rows = [(r.target, ", ".join(drafter.method for drafter in r.drafters)) for r in recipes]
    width = max(len(target) for target, _ in rows)
    lines = [f"{target:{width}}  {methods}" for target, methods in rows]
    credit = f"From {vllms_book().credit}. `draftgate recipes MODEL` shows one."
    return "\n".join(["With no published figures:", *lines, "", textwrap.fill(credit, _WIDTH)])


def config(recipe: Recipe, copy: str | None) -> str:
    """A config with every drafter, and the fastest as published selected. It may serve a `copy`."""
    model = copy or recipe.target
    where = f" as published for {recipe.hardware}" * recipe.is_measured
    header = f"{recipe.target}{where}. {' '.join(_credits(recipe))}"
    lines = [*_comment(header, 0), "models:", *_yaml({model: {}}, 2)]
    lines[-1] = lines[-1].removesuffix(" {}")
    lines += _yaml({"model": model, "drafter": recipe.fastest.method}, 4)
    lines.append("    drafters:")
    for drafter in recipe.drafters:
        settings = {"method": drafter.method, "model": drafter.model, **drafter.keys}
        settings = {key: value for key, value in settings.items() if value is not None}
        engine = {"engine": drafter.engine} if drafter.engine else {}
        lines += _comment(
            f"Published: {_speedups(drafter)}." if drafter.lengths else _unmeasured(drafter), 6
        )
        lines += _yaml({drafter.method: settings | engine}, 6)
    lines += (
        _yaml({"engine": recipe.engine}, 4)
        if recipe.engine
        else ["    engine:"] * bool(recipe.withheld)
    )
    for option, value in recipe.withheld.items():
        lines += _comment(f"Also published. {WITHHELD[option]}", 6)
        lines += [f"      # {line}" for line in _yaml({option: value}, 0)]
    return "\n".join(lines + (_yaml({"env": recipe.env}, 4) if recipe.env else []))


def _credits(recipe: Recipe) -> list[str]:
    credits = []
    if recipe.is_measured:
        credits.append(f"Figures and set-ups are from {catalog().credit}. {catalog().conditions}")
    if not all(drafter.lengths for drafter in recipe.drafters):
        source = vllms_book().credit
        credits.append(f"Set-ups with no figures are from {source}, with the options for AMD.")
    return credits


def _target_lines(recipe: Recipe) -> list[str]:
    lines = [recipe.target + f" on {recipe.hardware}" * recipe.is_measured]
    lines += _row("copies", list(recipe.copies), 2)
    lines += _row("engine", _flags(recipe.engine), 2)
    lines += _row("env", _pairs(recipe.env), 2)
    lines += _row("not applied", _flags(recipe.withheld), 2)
    for drafter in recipe.drafters:
        lines += _row(drafter.method, [drafter.model or _no_checkpoint(drafter)], 2)
        lines += _row("length", [str(drafter.length)] if drafter.length else [], 4)
        lines += _row("speed-up", [_speedups(drafter) if drafter.lengths else "none published"], 4)
        lines += _row("keys", _pairs(drafter.keys), 4)
        lines += _row("engine", _flags(drafter.engine), 4)
        lines += _row("without", _flags(dict.fromkeys(drafter.without, True)), 4)
    return lines


def _no_checkpoint(drafter: Published) -> str:
    return "inside the target" if describe(drafter.method).learned else "needs no checkpoint"


def _unmeasured(drafter: Published) -> str:
    length = f" vLLM's recipe has num_speculative_tokens: {drafter.length}." * bool(drafter.length)
    return f"No figures are published.{length}"


def _speedups(drafter: Published) -> str:
    def span(figures: tuple[float, float]) -> str:
        return f"{figures[0]:.2f}-{figures[1]:.2f}x"

    best = ", ".join(map(str, drafter.best_lengths))
    return (
        f"{span(drafter.speedup)} over lengths {drafter.lengths[0]}-{drafter.lengths[-1]}; "
        f"{span(drafter.best_speedup)} at the best ({best})"
    )


def _row(label: str, items: list[str], indent: int) -> list[str]:
    """Items after a label, wrapped between items only."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < _WIDTH:
            lines[-1] += f" {item}"
        else:
            lines.append(f"{' ' * indent}{'' if lines else label}".ljust(15) + item)
    return lines


def _flags(options: Mapping[str, Any]) -> list[str]:
    def value(setting: Any) -> str:
        if isinstance(setting, dict):
            return f" '{json.dumps(setting)}'"
        words = setting if isinstance(setting, list) else [setting]
        return "" if isinstance(setting, bool) else f" {shlex.join(map(str, words))}"

    return [f"--{'no-' * (v is False)}{k.replace('_', '-')}{value(v)}" for k, v in options.items()]


def _pairs(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def _comment(text: str, indent: int) -> list[str]:
    lead = f"{' ' * indent}# "
    return textwrap.wrap(text, _WIDTH, initial_indent=lead, subsequent_indent=lead)


def _yaml(data: Mapping[str, Any], indent: int) -> list[str]:
    return [" " * indent + line for line in yaml.safe_dump(data, sort_keys=False).splitlines()]
