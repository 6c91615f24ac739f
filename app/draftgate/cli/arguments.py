"""The arguments that `serve`, `check`, `tune`, `verify` and `train` share."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path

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
        f"  {'--' + name.replace('_', '-'):26} {field.description}\n"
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
    args, rest = shared.parse_known_args(argv)
    # What is left goes to vLLM, which would refuse a slip in one of our flags only minutes later.
    for flag in (word.partition("=")[0] for word in rest if word.startswith("--")):
        ours = [*shared._option_string_actions, "--drafter", "--capture-dir"]
        if meant := nearest(flag, ours, cutoff=0.88):
            if flag not in (meant, "--capture_dir"):
                raise ConfigError(f"unknown option {flag}. Did you mean {meant}?")
        elif flag == "--skip-check":
            raise ConfigError("--skip-check is for `draftgate serve` only. Remove it")
    file = args.config.expanduser() if args.config else None
    return args, load(rest, environ, file, args.only)
