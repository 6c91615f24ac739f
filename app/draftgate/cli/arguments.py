"""The arguments that `serve`, `check`, `tune`, `verify` and `train` share."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path

from draftgate.config.fields import snake
from draftgate.config.flags.misspellings import refuse_misspellings
from draftgate.config.flags.names import as_flag, meaning, meanings
from draftgate.config.flags.parse import OWN_OPTIONS
from draftgate.config.load import Loaded, load
from draftgate.config.schema import MODEL_FLAGS, CaptureSettings, Model, Server
from draftgate.errors import ConfigError, nearest

# Shown here, and read with the rest of the `vllm serve` line.
_DRAFTER_HELP = """\
model and drafter:
  MODEL                      A hub id or a folder; with --config, one of its models.
  --drafter NAME             A declared drafter, a method, or `none`.
  --spec-model ID            The draft checkpoint. Its method is worked out from it.
  --spec-tokens N|auto       The proposal length (default: auto).
  Any other `vllm serve` option goes to the engine, --speculative-config included.
"""


def parser(command: str, description: str) -> argparse.ArgumentParser:
    capture = {f"capture_{name}": field for name, field in CaptureSettings.model_fields.items()}
    server_help = "".join(
        f"  {as_flag(name):26} {field.description}\n"
        for name, field in (Model.model_fields | capture | Server.model_fields).items()
        if name in (*MODEL_FLAGS, *capture, *Server.model_fields)
    )
    shared = argparse.ArgumentParser(
        prog=f"draftgate {command}",
        usage="%(prog)s [MODEL] [--config FILE] [options]",
        description=description,
        epilog=_DRAFTER_HELP + (f"\nserver:\n{server_help}" if command == "serve" else ""),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    shared.add_argument(
        "--config", type=Path, metavar="FILE", help="A draftgate config, or a flat one of vLLM's."
    )
    shared.add_argument("--only", metavar="NAME", help="One of the config's models.")
    return shared


def parse(
    shared: argparse.ArgumentParser, argv: list[str], environ: Mapping[str, str] = os.environ
) -> tuple[argparse.Namespace, Loaded]:
    flags = [snake(flag) for flag in shared._option_string_actions if flag.startswith("--")]
    args, rest = shared.parse_known_args([_spelled_out(word, flags) for word in argv])
    # These are certain even where a newer vLLM may know an option that we do not.
    for flag in (word.partition("=")[0] for word in rest if word.startswith("--")):
        if flag == "--skip-check":
            raise ConfigError("--skip-check is for `draftgate serve` only. Remove it")
        meant = nearest(flag, [*shared._option_string_actions, "--drafter", "--capture-dir"], 0.88)
        if meant and not meanings(snake(flag), OWN_OPTIONS):
            raise ConfigError(f"unknown option {flag}. Did you mean {meant}?")
    file = args.config.expanduser() if args.config else None
    loaded = load(rest, environ, file, args.only)
    if not getattr(args, "skip_check", False):
        refuse_misspellings(loaded.config, loaded.document, flags)
    return args, loaded


def _spelled_out(word: str, flags: list[str]) -> str:
    """For the command's own flags. argparse would not weigh an abbreviation against vLLM's."""
    flag, equals, value = word.partition("=")
    name, negated = meaning(snake(flag), (*flags, *OWN_OPTIONS)) if word[:2] == "--" else ("", True)
    return f"{as_flag(name)}{equals}{value}" if name in flags and not negated else word
