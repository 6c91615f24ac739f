"""`draftgate serve`."""

import logging
import os

import uvloop
from setproctitle import setproctitle

from draftgate import installed
from draftgate.cli import arguments
from draftgate.cli.welcome import welcome
from draftgate.config.keys import Keys, load_keys
from draftgate.config.load import overruled
from draftgate.config.nodes import nodes_of
from draftgate.config.schema import Config
from draftgate.gateway.follower import follow
from draftgate.gateway.reloading import Reader, Reread
from draftgate.gateway.server import serve
from draftgate.outlet import unblock_standard_streams
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.follower import Follower
from draftgate.supervisor.starter import Policy


def run(argv: list[str], policy: Policy | None = None) -> int:
    parser = arguments.parser("serve", "Serve models behind an OpenAI-compatible API.")
    parser.add_argument(
        "--skip-check", action="store_true", help="Start even if the pairing check finds errors."
    )
    args, loaded = arguments.parse(parser, argv)
    keys = load_keys(loaded.api_keys, os.environ)
    if loaded.api_keys:
        # Anyone on the host can read a process's arguments.
        setproctitle("draftgate serve")
    # A model may bring a vLLM of its own, and then its engine does this check.
    if not policy and not any("PYTHONPATH" in model.env for model in loaded.config.models.values()):
        installed.require_vllm()
    unblock_standard_streams()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("draftgate").setLevel(logging.INFO)

    def read() -> Reread:
        _, again = arguments.parse(parser, argv)
        beaten = overruled(again.config, args.config.expanduser()) if args.config else ()
        return Reread(again.config, load_keys(again.api_keys, os.environ), beaten)

    if (nodes := nodes_of(loaded.config)) and nodes.follows:
        follower = Follower(loaded.config, nodes, policy or Policy(), skip_check=args.skip_check)
        uvloop.run(follow(follower, lambda: read().config))
        return 0
    reader = read if args.config else None
    uvloop.run(_serve(loaded.config, keys, policy or Policy(), args.skip_check, reader))
    return 0


async def _serve(
    config: Config, keys: Keys, policy: Policy, skip_check: bool, read: Reader | None
) -> None:
    fleet = Fleet(config, policy, skip_check=skip_check)

    def greet(url: str) -> None:
        serving = [model for model in fleet.models.values() if model.state != "failed"]
        model = max(serving, key=lambda each: "generate" in each.tasks)
        text = welcome(url, model.name, config.server, needs_key=bool(keys.api), tasks=model.tasks)
        print(text, flush=True)

    await serve(fleet, keys, greet, read)
