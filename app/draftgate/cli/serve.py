"""`draftgate serve`."""

import json
import logging
import os
import shlex
from collections.abc import Collection

import uvloop
from setproctitle import setproctitle

from draftgate.cli import arguments
from draftgate.config.keys import Keys, load_keys, require_peer_key
from draftgate.config.load import overruled
from draftgate.config.nodes import nodes_of
from draftgate.config.schema import Server
from draftgate.gateway.follower_node import follow
from draftgate.gateway.run import serve
from draftgate.host import installed
from draftgate.host.log_queue import unblock_standard_streams
from draftgate.supervisor.fleet import Fleet
from draftgate.supervisor.nodes.follower import Follower
from draftgate.supervisor.policy import Policy
from draftgate.supervisor.reload.reloader import Reader, Reread

# Most of the answer repeats the prompt, so even the simplest drafter helps.
EXAMPLE_PROMPT = """\
Repeat this code exactly, with the function renamed to summarize:

def stats(orders):
    total = 0
    count = 0
    for order in orders:
        if order.paid:
            total += order.amount
            count += 1
    average = total / count if count else 0
    return total, count, average"""


def welcome(
    url: str,
    model: str,
    settings: Server,
    *,
    needs_key: bool,
    tasks: Collection[str],
) -> str:
    body = {
        "model": model,
        "temperature": 0,
        "max_tokens": 100,
        "messages": [{"role": "user", "content": EXAMPLE_PROMPT}],
    }
    curl = "curl -s" + (f" --unix-socket {shlex.quote(settings.uds)}" if settings.uds else "")
    key = ' -H "Authorization: Bearer $DRAFTGATE_API_KEY"' * needs_key
    if "generate" not in tasks:
        listing = shlex.quote(f"{url}/admin/models")
        said = f"Ready. The status page is at {url}/. Each model's `routes`:"
        return f"\n{said}\n\n{curl} {listing}{key}\n"
    chat, metrics = shlex.quote(f"{url}/v1/chat/completions"), shlex.quote(f"{url}/metrics")
    with_key = ", with one of your keys in DRAFTGATE_API_KEY" * needs_key
    figures = "proposal_gain_ratio|acceptance_rate|mean_accepted_length|output_tokens_per_second"
    return (
        f"\nReady. The status page is at {url}/. Try it{with_key}:\n\n"
        f"{curl} {chat}{key} -w '\\n' -d {shlex.quote(json.dumps(body))}\n\n"
        "Then see what the drafter did. With a gain ratio above 1, you are faster:\n\n"
        f"{curl} {metrics}{key} | grep -E '^draftgate_({figures})'\n"
    )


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
        require_peer_key(keys, again.config)
        return Reread(again.config, again.api_keys, beaten)

    require_peer_key(keys, loaded.config)
    if (nodes := nodes_of(loaded.config)) and nodes.follows:
        follower = Follower(
            loaded.config, nodes, keys.peer, policy or Policy(), skip_check=args.skip_check
        )
        uvloop.run(follow(follower, lambda: read().config))
        return 0

    async def lead() -> None:
        fleet = Fleet(loaded.config, keys.peer, policy or Policy(), skip_check=args.skip_check)
        await _serve(fleet, keys, read if args.config else None)

    uvloop.run(lead())
    return 0


async def _serve(fleet: Fleet, keys: Keys, read: Reader | None) -> None:
    def greet(url: str) -> None:
        serving = [model for model in fleet.models.values() if model.status.state != "failed"]
        model = max(serving, key=lambda each: "generate" in each.status.tasks)
        text = welcome(
            url,
            model.name,
            fleet.config.server,
            needs_key=keys.api.is_required,
            tasks=model.status.tasks,
        )
        print(text, flush=True)

    await serve(fleet, keys, greet, read)
