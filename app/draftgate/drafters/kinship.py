"""The known target that a quantised copy or a fine-tune comes from."""

import re
from contextlib import suppress

import yaml

from draftgate.drafters import recipes
from draftgate.drafters.checkpoint import Checkpoint, base_name, hub_id
from draftgate.drafters.files import Unreadable


def origin(source: str, checkpoint: Checkpoint | None = None) -> recipes.Recipe | None:
    """By its name, or else by the base that its config or its model card names."""
    names = [source, *_bases(checkpoint)] if checkpoint else [source]
    return next(filter(None, map(_by_name, names)), None)


def advice(source: str, method: str, checkpoint: Checkpoint | None = None) -> str:
    """For someone who has no checkpoint for this method."""
    if recipes.for_target(source) or not (recipe := origin(source, checkpoint)):
        return recipes.advice(source, method)
    if (published := recipe.drafter(method)) and published.model:
        return f"If this is a copy of {recipe.target}, its recipe uses {published.model}."
    return f"If this is a copy of {recipe.target}, see `draftgate recipes {recipe.target}`."


def _by_name(source: str) -> recipes.Recipe | None:
    wanted = hub_id(source).lower()
    for recipe in (*recipes.every(), *recipes.vllms_book().recipes):
        if wanted in map(str.lower, (recipe.target, *recipe.copies)):
            return recipes.for_target(recipe.target)
    alike = (each for each in recipes.every() if recipes.is_named_after(source, each.target))
    return max(alike, key=lambda recipe: len(base_name(recipe.target)), default=None)


def _bases(checkpoint: Checkpoint) -> list[str]:
    named: list[object] = [checkpoint.config.word("_name_or_path")]
    with suppress(Unreadable, yaml.YAMLError, ValueError, RecursionError):
        header = re.match(r"\s*---\r?\n(.*?)\n---", checkpoint.card(), re.DOTALL)
        card = yaml.safe_load(header[1]) if header else None
        base = card.get("base_model") if isinstance(card, dict) else None
        named += base if isinstance(base, list) else [base]
    return [name for name in named if name and isinstance(name, str)]
