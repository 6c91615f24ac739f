"""`draftgate recipes`: the published pairings of target and drafter."""

import argparse

from draftgate.drafters import recipe_text, recipes
from draftgate.errors import ConfigError, nearest


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="draftgate recipes", description="List published pairings of target and drafter."
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="A hub id, or a part of one.")
    parser.add_argument(
        "--yaml", action="store_true", help="Print a config with all of MODEL's drafters."
    )
    args = parser.parse_args(argv)
    found = _find(args.model) if args.model else list(recipes.book().recipes)
    if not args.yaml:
        print(recipe_text.listing(found))
    elif len(found) == 1:
        print(recipe_text.config(found[0]))
    else:
        raise ConfigError(f"--yaml needs one model. Name one of these:{_names(found)}")
    return 0


def _find(model: str) -> list[recipes.Recipe]:
    if found := recipes.matching(model):
        return found
    every = list(recipes.book().recipes)
    meant = nearest(model, [recipe.target for recipe in every])
    hint = f" Did you mean '{meant}'?" if meant else ""
    raise ConfigError(
        f"there is no recipe for '{model}'.{hint} Any model can use `--drafter ngram`, or "
        f"--spec-model with a drafter trained for it. These have recipes:{_names(every)}"
    )


def _names(found: list[recipes.Recipe]) -> str:
    return "".join(f"\n  {recipe.target}" for recipe in found)
