"""The known target that a quantised copy or a fine-tune comes from."""

import re
from contextlib import suppress

import yaml

from draftgate.drafters.checkpoints.checkpoint import Checkpoint, base_name, hub_id
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.recipes import catalog


def origin(source: str, checkpoint: Checkpoint | None = None) -> catalog.Recipe | None:
    """By its name, or else by the base that its config or its model card names."""
    names = [source, *_bases(checkpoint)] if checkpoint else [source]
    return next(filter(None, map(_by_name, names)), None)


def advice(source: str, method: str, checkpoint: Checkpoint | None = None) -> str:
    """For someone who has no checkpoint for this method."""
    if catalog.for_target(source) or not (recipe := origin(source, checkpoint)):
        return catalog.advice(source, method)
    if (published := recipe.drafter(method)) and published.model:
        return f"If this is a copy of {recipe.target}, its recipe uses {published.model}."
    return f"If this is a copy of {recipe.target}, see `draftgate recipes {recipe.target}`."


def _by_name(source: str) -> catalog.Recipe | None:
    wanted = hub_id(source).lower()
    for recipe in (*catalog.every(), *catalog.vllms_book().recipes):
        if wanted in map(str.lower, (recipe.target, *recipe.copies)):
            return catalog.for_target(recipe.target)
    alike = (each for each in catalog.every() if catalog.is_named_after(source, each.target))
    return max(alike, key=lambda recipe: len(base_name(recipe.target)), default=None)


def _bases(checkpoint: Checkpoint) -> list[str]:
    named: list[object] = [checkpoint.config.word("_name_or_path")]
    with suppress(Unreadable, yaml.YAMLError, ValueError, RecursionError):
        header = re.match(r"\s*---\r?\n(.*?)\n---", checkpoint.card(), re.DOTALL)
        card = yaml.safe_load(header[1]) if header else None
        base = card.get("base_model") if isinstance(card, dict) else None
        named += base if isinstance(base, list) else [base]
    return [name for name in named if name and isinstance(name, str)]
