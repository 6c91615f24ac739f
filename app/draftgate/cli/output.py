"""The config that `tune` and `train` write back: the user's whole one."""

import argparse
import shlex
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftgate.cli import arguments
from draftgate.config.load import load
from draftgate.config.schema import Config
from draftgate.errors import ConfigError
from draftgate.tuning.arms import holds_secret
from draftgate.tuning.folder import CONFIG


@dataclass(frozen=True)
class Whole:
    config: Config
    private: bool
    serve_command: str


def whole_config(parser: argparse.ArgumentParser, argv: list[str], config: Config) -> Whole:
    # Without this host's variables: the image's listen address must not travel with the file.
    args, loaded = arguments.parse(parser, argv, environ={})
    file = args.config.expanduser() if args.config else None
    if file and file.resolve() == (args.out / CONFIG).resolve():
        raise ConfigError(f"--out would overwrite your config, {file}. Choose another")
    whole = _with_other_models(config.model_copy(update={"server": loaded.config.server}), file)
    private = holds_secret(whole) or (file is not None and not file.stat().st_mode & stat.S_IROTH)
    return Whole(whole, private, f"draftgate serve --config {shlex.quote(str(args.out / CONFIG))}")


def _with_other_models(config: Config, file: Path | None) -> Config:
    """The models that --only left out belong in the written config too."""
    with suppress(ConfigError):  # A flat file may name no model.
        models = load([], {}, file).config.models if file else {}
        if config.models.keys() <= models.keys():
            return config.model_copy(update={"models": models | config.models})
    return config
