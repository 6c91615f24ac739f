"""The known pairings of targets and drafters: those with published figures, then vLLM's."""

import re
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict

from draftgate.drafters.checkpoints.checkpoint import base_name, hub_id
from draftgate.drafters.methods import vllm_name

GENERATED = Path(__file__).with_name("vllm_recipes.json")
WITHHELD = {
    "trust_remote_code": "It runs the repository's code: turn it on only if vLLM asks for it.",
    "chat_template": "The file is in vLLM's source tree: give its path on your host.",
}
"""The options that a printed config only mentions, each with the reason."""


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Published(Entry):
    """One drafter of a target. recipes.yaml explains the fields."""

    method: str
    model: str | None = None
    keys: dict[str, Any] = {}
    engine: dict[str, Any] = {}
    length: int | None = None
    """The one that vLLM's recipe gives."""
    lengths: tuple[int, ...] = ()
    """Those that were measured. With none, the figures mean nothing."""
    speedup: tuple[float, float] = (0, 0)
    best_lengths: tuple[int, ...] = ()
    best_speedup: tuple[float, float] = (0, 0)
    without: tuple[str, ...] = ()


class Recipe(Entry):
    target: str
    copies: tuple[str, ...] = ()
    gpu: str = ""
    engine: dict[str, Any]
    env: dict[str, str] = {}
    withheld: dict[str, Any] = {}
    drafters: tuple[Published, ...]

    @property
    def is_measured(self) -> bool:
        return any(drafter.lengths for drafter in self.drafters)

    @property
    def hardware(self) -> str:
        return f"{self.engine.get('tensor_parallel_size', 1)} x {self.gpu}"

    @property
    def fastest(self) -> Published:
        return max(self.drafters, key=lambda drafter: sum(drafter.best_speedup))

    def drafter(self, method: str) -> Published | None:
        return next((d for d in self.drafters if method in (d.method, vllm_name(d.method))), None)


class Catalog(Entry):
    credit: str
    conditions: str = ""
    recipes: tuple[Recipe, ...]


@cache
def catalog() -> Catalog:
    text = resources.files(__package__).joinpath("recipes.yaml").read_text("utf-8")
    return Catalog.model_validate(yaml.safe_load(text))


@cache
def vllms_book() -> Catalog:
    return Catalog.model_validate_json(GENERATED.read_bytes())


@cache
def every() -> tuple[Recipe, ...]:
    """Where both books have a target, the one with figures stands, and gains other methods."""
    others = {recipe.target.lower(): recipe for recipe in vllms_book().recipes}
    measured = []
    for recipe in catalog().recipes:
        theirs = others.pop(recipe.target.lower(), recipe)
        more = (drafter for drafter in theirs.drafters if not recipe.drafter(drafter.method))
        measured.append(recipe.model_copy(update={"drafters": (*recipe.drafters, *more)}))
    return (*measured, *others.values())


def for_target(source: str) -> Recipe | None:
    wanted = hub_id(source).lower()
    return next((recipe for recipe in every() if recipe.target.lower() == wanted), None)


def for_checkpoint(source: str) -> tuple[Recipe, Published] | None:
    wanted = hub_id(source).lower()
    pairs = ((recipe, drafter) for recipe in every() for drafter in recipe.drafters)
    return next((pair for pair in pairs if (pair[1].model or "").lower() == wanted), None)


def matching(words: str) -> list[Recipe]:
    """The recipe for a hub id, or else those whose id holds these words."""
    wanted = hub_id(words.strip()).rstrip("/").lower()
    if recipe := for_target(wanted):
        return [recipe]
    return [recipe for recipe in every() if wanted in recipe.target.lower()]


def advice(source: str, method: str) -> str:
    """What the recipes offer to someone who has no checkpoint for this method."""
    if recipe := for_target(source):
        return f"The recipe for {recipe.target} has {', '.join(d.method for d in recipe.drafters)}."
    for recipe in every():
        published = recipe.drafter(method)
        if published and published.model and is_named_after(source, recipe.target):
            return f"If this is a copy of {recipe.target}, its recipe uses {published.model}."
    return "`draftgate recipes` lists the published ones, and `draftgate train` makes one."


def is_named_after(source: str, target: str) -> bool:
    # GLM-5.1 holds the name GLM-5, but is another model.
    return bool(re.search(rf"-{re.escape(base_name(target))}-(?!\d-)", f"-{base_name(source)}-"))
