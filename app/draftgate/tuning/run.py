"""A sweep from its flags to its written config, for `tune` and `train`."""

import argparse
from collections.abc import Sequence
from datetime import UTC, datetime

from draftgate.config.dump import to_yaml
from draftgate.config.schema import NONE, Config
from draftgate.drafters.resolved import ResolvedModel
from draftgate.host import hardware
from draftgate.measuring.progress import say
from draftgate.measuring.verification import Scope
from draftgate.prompts.records import Prompt
from draftgate.prompts.sample import Sample
from draftgate.tuning import confirmation, options
from draftgate.tuning.arms import arm_for, with_winner
from draftgate.tuning.folder import Folder
from draftgate.tuning.ranking import summarise
from draftgate.tuning.report.terminal import config_comment
from draftgate.tuning.results import Results, Workload
from draftgate.tuning.sweep import Sweep

_FEWEST_CHECK_STREAMS = 4


def plan_results(args: argparse.Namespace, subject: ResolvedModel, sample: Sample) -> Results:
    name, model = subject.name, subject.model
    machine = hardware.describe()
    effort = options.effort_for(machine)
    return Results(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        name=name,
        model=model.model,
        software=hardware.software(),
        hardware=machine,
        workload=Workload(
            source=sample.source,
            prompts=sample.total,
            digest=sample.digest,
            concurrency=list(args.concurrency or effort.concurrency),
            repeats=args.repeats,
            seconds=args.seconds or effort.seconds,
            max_tokens=args.max_tokens,
            temperature=args.temperature,
            raw=args.raw,
            tolerance=args.tolerance,
        ),
        arms=[arm_for(subject, drafter, args.lengths) for drafter in (NONE, *model.drafters)],
    )


def measure(
    config: Config, sample: Sample, planned: Results, folder: Folder, spare: Sequence[Prompt] = ()
) -> Results:
    """Resumes what `folder` holds, and saves the choice. `spare` prompts may warm a drafter."""
    scope = Scope(
        streams=max(*planned.workload.concurrency, _FEWEST_CHECK_STREAMS),
        max_tokens=options.effort_for(planned.hardware).check_tokens,
        seconds=planned.workload.seconds,
    )
    results = folder.resume(planned)
    if done := results.measurement_count:
        say(f"Resuming, with {done} measurements kept.")
    Sweep(config, sample.prompts, scope, results, folder, spare).run()
    results.notes = list(dict.fromkeys([*sample.notes, *results.notes]))
    results.summary = summarise(results)
    results.recommendation = confirmation.conclude(results)
    folder.save(results)
    return results


def winning_config(results: Results, config: Config, command: str) -> str:
    """The text of `config` with the winner selected."""
    winner = results.recommendation
    assert winner  # `measure` has chosen.
    model = with_winner(config.models[results.name], results.arm(winner.drafter), winner)
    config = config.model_copy(update={"models": config.models | {results.name: model}})
    return config_comment(results.name, winner, command) + to_yaml(config)
