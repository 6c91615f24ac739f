"""`draftgate recipes`: the published pairings of target and drafter."""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

from draftgate.drafters.checkpoints.checkpoint import Checkpoint, CheckpointCache
from draftgate.drafters.checkpoints.files import Unreadable
from draftgate.drafters.recipes import catalog, origin, text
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
    if not (args.model or args.yaml):
        measured = [recipe for recipe in catalog.every() if recipe.is_measured]
        others = [recipe for recipe in catalog.every() if not recipe.is_measured]
        print(text.listing(measured), text.overview(others), sep="\n\n")
        return 0
    found, copy = _find(args.model) if args.model else (list(catalog.every()), None)
    if not args.yaml:
        print(text.listing(found))
    elif len(found) == 1:
        print(text.config(found[0], copy))
    else:
        raise ConfigError(f"--yaml needs one model. Name one of these:{_names(found)}")
    return 0


def _find(model: str) -> tuple[list[catalog.Recipe], str | None]:
    """With the model itself, where the recipe is that of its origin."""
    source = model.strip().rstrip("/") or model
    if found := catalog.matching(model):
        if "/" in source and not catalog.for_target(source):
            others = ", ".join(recipe.target for recipe in found)
            print(
                f"There is no recipe for {source} itself. This is for {others}.\n", file=sys.stderr
            )
        return found, None
    if recipe := origin.origin(source) or origin.origin(source, _open(source)):
        ways = (
            f"--spec-model {drafter.model}" if drafter.model else f"--drafter {drafter.method}"
            for drafter in recipe.drafters
        )
        print(
            f"There is no recipe for {source}. If it is a copy or a fine-tune of {recipe.target}, "
            f"try {' or '.join(ways)}: `draftgate check` says whether that fits. The more a "
            "fine-tune has changed, the less is accepted: `draftgate train` makes it its own.\n",
            file=sys.stderr,
        )
        return [recipe], source
    meant = nearest(model, [recipe.target for recipe in catalog.every()])
    hint = f" Did you mean '{meant}'?" if meant else ""
    raise ConfigError(
        f"there is no recipe for '{model}'.{hint} Any model can use `--drafter ngram`, and "
        "`draftgate train` makes it a drafter of its own. `draftgate recipes` lists the others"
    )


def _open(source: str) -> Checkpoint | None:
    with suppress(Unreadable):
        return (
            CheckpointCache().open(source, {}, {})
            if "/" in source or Path(source).is_dir()
            else None
        )
    return None


def _names(found: list[catalog.Recipe]) -> str:
    return "".join(f"\n  {recipe.target}" for recipe in found)
