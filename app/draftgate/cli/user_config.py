"""The config that `tune` and `train` write back: the user's whole one."""

import argparse
import shlex
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftgate.cli import arguments
from draftgate.config.load import load
from draftgate.config.schema import Config, Model
from draftgate.drafters.checkpoints.checkpoint import CheckpointCache
from draftgate.drafters.plan import unpack_head
from draftgate.errors import ConfigError
from draftgate.tuning.arms import holds_secret
from draftgate.tuning.folder import CONFIG


@dataclass(frozen=True)
class UserConfig:
    config: Config
    private: bool
    serve_command: str


def read_user_config(
    parser: argparse.ArgumentParser, argv: list[str], config: Config
) -> UserConfig:
    # Without this host's variables: the image's listen address must not travel with the file.
    args, loaded = arguments.parse(parser, argv, environ={})
    file = args.config.expanduser() if args.config else None
    written = (getattr(args, "publish", None) or args.out) / CONFIG
    # With --publish it is the config that an earlier round wrote, and none writes it again.
    if file and file.resolve() == written.resolve() and not getattr(args, "publish", None):
        raise ConfigError(f"--out would overwrite your config, {file}. Choose another")
    models = {name: _as_given(m, loaded.config.models[name]) for name, m in config.models.items()}
    config = config.model_copy(update={"server": loaded.config.server, "models": models})
    user = _with_other_models(config, file)
    private = holds_secret(user) or (file is not None and not file.stat().st_mode & stat.S_IROTH)
    return UserConfig(user, private, f"draftgate serve --config {shlex.quote(str(written))}")


def _as_given(measured: Model, given: Model) -> Model:
    """The user's own options, under the names that the drafters have been given since."""
    given = unpack_head(given, CheckpointCache())
    drafters = dict(zip(measured.drafters, given.drafters.values(), strict=True))
    return given.model_copy(update={"drafter": measured.drafter, "drafters": drafters})


def _with_other_models(config: Config, file: Path | None) -> Config:
    """The models that --only left out belong in the written config too."""
    with suppress(ConfigError):  # A flat file may name no model.
        models = load([], {}, file).config.models if file else {}
        if config.models.keys() <= models.keys():
            return config.model_copy(update={"models": models | config.models})
    return config
