"""The `draftgate` command: picks a subcommand and turns errors into an exit status."""

import importlib
import os
import sys

from draftgate import __version__
from draftgate.errors import ConfigError, DraftgateError, nearest
from draftgate.measuring.progress import say

COMMANDS = {
    "serve": "Serve models behind an OpenAI-compatible API.",
    "check": "Say whether each drafter fits its target, without loading either.",
    "tune": "Measure drafters and proposal lengths on your prompts.",
    "train": "Train a drafter on your traffic, and measure it.",
    "verify": "Check that a drafter leaves the output unchanged.",
    "prompts": "Show how a prompt file or captured traffic is read.",
    "forget": "Remove a user's or a tenant's records from captured traffic.",
    "recipes": "List published pairings of target and drafter.",
}
USAGE = (
    "usage: draftgate COMMAND [options]\n\n"
    + "".join(f"  {name:9} {summary}\n" for name, summary in COMMANDS.items())
    + "\n`draftgate COMMAND --help` lists a command's options."
)


def main(argv: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    try:
        status = _run(command, rest)
        print(end="", flush=True)  # So that a reader who has left is noticed here.
        return status
    except DraftgateError as error:
        say(f"draftgate: {error}".expandtabs())  # It may quote a user's file.
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Without this, Python's last flush complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(command: str, argv: list[str]) -> int:
    if command in ("-h", "--help", "help", "-v", "--version"):
        print(f"draftgate {__version__}" if "v" in command else USAGE)
        return 0
    if command not in COMMANDS:
        hint = f" Did you mean '{meant}'?" if (meant := nearest(command, COMMANDS)) else ""
        problem = f"unknown command '{command}'.{hint}" if command else "no command given."
        raise ConfigError(f"{problem}\n\n{USAGE}")
    # Imported on demand, so that a quick command does not wait for the server's libraries.
    status: int = importlib.import_module(f"draftgate.cli.{command}").run(argv)
    return status
