"""The published pairings of targets and drafters, from recipes.yaml."""

from functools import cache
from importlib import resources
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict

from draftgate.drafters.checkpoint import hub_id
from draftgate.drafters.methods import vllm_name


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Published(Entry):
    """One drafter of a target. recipes.yaml explains the fields."""

    method: str
    model: str | None = None
    keys: dict[str, Any] = {}
    engine: dict[str, Any] = {}
    lengths: tuple[int, ...]
    speedup: tuple[float, float]
    best_lengths: tuple[int, ...]
    best_speedup: tuple[float, float]
    without: tuple[str, ...] = ()


class Recipe(Entry):
    target: str
    gpu: str
    engine: dict[str, Any]
    env: dict[str, str] = {}
    withheld: dict[str, Any] = {}
    drafters: tuple[Published, ...]

    @property
    def hardware(self) -> str:
        return f"{self.engine.get('tensor_parallel_size', 1)} x {self.gpu}"

    @property
    def fastest(self) -> Published:
        return max(self.drafters, key=lambda drafter: sum(drafter.best_speedup))

    def drafter(self, method: str) -> Published | None:
        return next((d for d in self.drafters if method in (d.method, vllm_name(d.method))), None)


class Book(Entry):
    credit: str
    conditions: str
    recipes: tuple[Recipe, ...]


@cache
def book() -> Book:
    text = resources.files("draftgate.drafters").joinpath("recipes.yaml").read_text("utf-8")
    return Book.model_validate(yaml.safe_load(text))


def for_target(source: str) -> Recipe | None:
    wanted = hub_id(source).lower()
    return next((recipe for recipe in book().recipes if recipe.target.lower() == wanted), None)


def for_checkpoint(source: str) -> tuple[Recipe, Published] | None:
    wanted = hub_id(source).lower()
    pairs = ((recipe, drafter) for recipe in book().recipes for drafter in recipe.drafters)
    return next((pair for pair in pairs if (pair[1].model or "").lower() == wanted), None)


def matching(words: str) -> list[Recipe]:
    """The recipe for a hub id, or else those whose id holds these words."""
    wanted = hub_id(words.strip()).rstrip("/").lower()
    if recipe := for_target(wanted):
        return [recipe]
    return [recipe for recipe in book().recipes if wanted in recipe.target.lower()]


def advice(source: str, method: str) -> str:
    """What the recipes offer to someone who has no checkpoint for this method."""
    if recipe := for_target(source):
        return f"The recipe for {recipe.target} has {', '.join(d.method for d in recipe.drafters)}."
    for recipe in book().recipes:
        published = recipe.drafter(method)
        if published and published.model and _last_part(recipe.target) in _last_part(source):
            return f"If this is a copy of {recipe.target}, its recipe uses {published.model}."
    return "`draftgate recipes` lists the published ones."


def _last_part(source: str) -> str:
    return source.strip().rstrip("/").rpartition("/")[2].lower()
