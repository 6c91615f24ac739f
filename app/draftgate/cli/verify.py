"""`draftgate verify`: check that the selected drafter leaves the output unchanged."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from draftgate.cli import arguments
from draftgate.cli.inputs import Inputs
from draftgate.config.schema import NONE, Config, only_model
from draftgate.errors import ConfigError, DraftgateError
from draftgate.host import hardware
from draftgate.measuring import verification
from draftgate.measuring.client import Client
from draftgate.measuring.measurements import Verification
from draftgate.measuring.progress import say
from draftgate.measuring.requests import Defaults, screen
from draftgate.measuring.served import log_path, served
from draftgate.prompts.records import Prompt
from draftgate.tuning import options
from draftgate.tuning.arms import alone
from draftgate.tuning.options import ON_CPU, ON_GPU, number
from draftgate.tuning.report.terminal import verify_table


def run(argv: list[str]) -> int:
    args, loaded = arguments.parse(_parser(), argv)
    inputs = Inputs(args, loaded)
    resolved, subject = inputs.resolved, inputs.subject
    name, model = subject.name, subject.model
    if model.drafter == NONE:
        choices = ", ".join(model.drafters) or "a method, such as ngram"
        raise ConfigError(f"no drafter is selected. Add --spec-model ID, or --drafter: {choices}")
    inputs.present(sample := inputs.read())
    # Known now, this spares the wait for the baseline.
    if errors := subject.plans[model.drafter].errors:
        raise DraftgateError("\n".join(map(str, errors)))

    logs = Path(tempfile.mkdtemp(prefix="draftgate-verify-"))
    found = _verify(args, resolved.config, sample.prompts, logs)
    if found.passed:
        shutil.rmtree(logs)
    if args.json:
        print(json.dumps({"model": name, "drafter": model.drafter, **found.model_dump()}, indent=2))
    else:
        print(verify_table(model.drafter, found))
    return 0 if found.passed else 1


def _parser() -> argparse.ArgumentParser:
    parser = arguments.parser(
        "verify",
        "Run the prompts, greedy and seeded, with no drafter and with the selected one, and\n"
        "compare the tokens. Exits 1 for a real divergence, and 0 for a numeric tie.",
    )
    options.add_shared_flags(parser)
    add = parser.add_argument
    add(
        "--concurrency",
        type=number(int, 2, 2048),
        metavar="N",
        help=f"Requests sent together (default: {max(ON_GPU.concurrency)}; "
        f"with no GPU, {max(ON_CPU.concurrency)}).",
    )
    add(
        "--max-tokens",
        type=number(int, 2),
        metavar="N",
        help=f"The longest answer (default: {ON_GPU.check_tokens}; "
        f"with no GPU, {ON_CPU.check_tokens}).",
    )
    add(
        "--seconds",
        type=number(float, 0),
        default=20,
        metavar="S",
        help="After this long, a scenario takes no further prompts (default: %(default)s).",
    )
    add("--json", action="store_true", help="Print the findings as JSON.")
    return parser


def _verify(
    args: argparse.Namespace, config: Config, prompts: list[Prompt], logs: Path
) -> Verification:
    effort = options.effort_for(hardware.describe())
    scope = verification.Scope(
        streams=args.concurrency or max(effort.concurrency),
        max_tokens=args.max_tokens or effort.check_tokens,
        seconds=args.seconds,
    )
    defaults = Defaults(raw=args.raw, max_tokens=scope.max_tokens)
    drafter = only_model(config)[1].drafter

    async def record(client: Client) -> list[verification.Recording]:
        screening = await screen(client, prompts, defaults)
        for note in screening.notes:
            say(note)
        requests = screening.requests(prompts, defaults)
        return await verification.record(client, requests, scope, lambda s: say(f"{NONE}: {s}"))

    async def replay(client: Client) -> Verification:
        return await verification.replay(
            client, recordings, args.tolerance, lambda s: say(f"{drafter}: {s}")
        )

    say(f"{NONE}: starting the engine (log: {log_path(logs, NONE)})")
    recordings = served(alone(config, NONE), logs, record)
    say(f"{drafter}: starting the engine (log: {log_path(logs, drafter)})")
    return served(alone(config, drafter), logs, replay)
