"""Recipes written out: as a list to read, and as a config to serve."""

import json
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from draftgate.drafters.recipes import Published, Recipe, book

_WIDTH = 100
_WHY_WITHHELD = {
    "trust_remote_code": "It runs the repository's code: turn it on only if vLLM asks for it.",
    "chat_template": "The file is in vLLM's source tree: give its path on your host.",
}


def listing(recipes: Iterable[Recipe]) -> str:
    blocks = ["\n".join(_target_lines(recipe)) for recipe in recipes]
    return "\n\n".join([*blocks, textwrap.fill(_credit(), _WIDTH)])


def config(recipe: Recipe) -> str:
    """A config with every drafter, and the fastest as published selected."""
    header = f"{recipe.target} as published for {recipe.hardware}. {_credit()}"
    lines = [*_comment(header, 0), "models:", f"  {recipe.target}:"]
    lines += _yaml({"model": recipe.target, "drafter": recipe.fastest.method}, 4)
    lines.append("    drafters:")
    for drafter in recipe.drafters:
        settings = {"method": drafter.method, "model": drafter.model, **drafter.keys}
        settings = {key: value for key, value in settings.items() if value is not None}
        engine = {"engine": drafter.engine} if drafter.engine else {}
        lines += _comment(f"Published: {_speedups(drafter)}.", 6)
        lines += _yaml({drafter.method: settings | engine}, 6)
    lines += _yaml({"engine": recipe.engine}, 4)
    for option, value in recipe.withheld.items():
        lines += _comment(f"Also published. {_WHY_WITHHELD[option]}", 6)
        lines += [f"      # {line}" for line in _yaml({option: value}, 0)]
    return "\n".join(lines + (_yaml({"env": recipe.env}, 4) if recipe.env else []))


def _credit() -> str:
    return f"Figures and set-ups are from {book().credit}. {book().conditions}"


def _target_lines(recipe: Recipe) -> list[str]:
    lines = [f"{recipe.target} on {recipe.hardware}"]
    lines += _row("engine", _flags(recipe.engine), 2)
    lines += _row("env", _pairs(recipe.env), 2)
    lines += _row("not applied", _flags(recipe.withheld), 2)
    for drafter in recipe.drafters:
        lines += _row(drafter.method, [drafter.model or "inside the target"], 2)
        lines += _row("speed-up", [_speedups(drafter)], 4)
        lines += _row("keys", _pairs(drafter.keys), 4)
        lines += _row("engine", _flags(drafter.engine), 4)
        lines += _row("without", _flags(dict.fromkeys(drafter.without, True)), 4)
    return lines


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
        return f" '{json.dumps(setting)}'" if isinstance(setting, dict) else f" {setting}"

    return [f"--{k.replace('_', '-')}{'' if v is True else value(v)}" for k, v in options.items()]


def _pairs(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def _comment(text: str, indent: int) -> list[str]:
    lead = f"{' ' * indent}# "
    return textwrap.wrap(text, _WIDTH, initial_indent=lead, subsequent_indent=lead)


def _yaml(data: Mapping[str, Any], indent: int) -> list[str]:
    return [" " * indent + line for line in yaml.safe_dump(data, sort_keys=False).splitlines()]
