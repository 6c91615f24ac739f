"""`draftgate tune`: measure drafters and lengths, and write the winner's config."""

import argparse

from draftgate.cli import arguments
from draftgate.cli.inputs import Inputs
from draftgate.cli.user_config import read_user_config
from draftgate.drafters.resolved import resolve_config
from draftgate.errors import ConfigError
from draftgate.measuring.progress import say
from draftgate.prompts.sample import BUILT_IN_WARNING
from draftgate.tuning import backends, confirmation, options
from draftgate.tuning.folder import CONFIG, REPORT, RESULTS, open_folder
from draftgate.tuning.report.html import render_report
from draftgate.tuning.report.terminal import tune_table
from draftgate.tuning.run import measure, plan_results, winning_config


def run(argv: list[str]) -> int:
    args, loaded = arguments.parse(_parser(), argv)
    inputs = Inputs(args, loaded)
    resolved, subject = inputs.resolved, inputs.subject
    config, model = resolved.config, subject.model
    if not model.drafters:
        raise ConfigError(
            "there is no drafter to measure. Declare some under `drafters:`, or add --drafter "
            f"ngram or --spec-model ID. `draftgate recipes {model.model}` lists published ones"
        )
    user = read_user_config(_parser(), argv, config)
    inputs.present(sample := inputs.read())
    if not sample.source:
        say(f"Warning: {BUILT_IN_WARNING}")
    if variants := backends.variants(subject):
        say(
            f"Also measuring other attention backends: {', '.join(variants)}. To measure just "
            "one, name it with --attention-backend."
        )
        resolved = resolve_config(backends.with_variants(config, subject, variants))
    planned = plan_results(args, resolved.models[subject.name], sample)
    for name in variants:
        planned.arm(name).notes.append(backends.NOTE)
    with open_folder(args.out) as folder:
        try:
            results = measure(resolved.config, sample, planned, folder)
        except KeyboardInterrupt:
            say(f"Interrupted. {args.out / RESULTS} is kept: the same command resumes the run.")
            raise
        assert results.recommendation  # `measure` has chosen.
        written = backends.with_variants(user.config, subject, [results.recommendation.drafter])
        folder.write(CONFIG, winning_config(results, written, "tune"), private=user.private)
        folder.write(REPORT, render_report(results, user.serve_command))
    print(tune_table(results))
    print(f"\nReport: {args.out / REPORT}\nServe:  {user.serve_command}")
    return 1 if confirmation.all_failed(results) else 0


def _parser() -> argparse.ArgumentParser:
    parser = arguments.parser(
        "tune",
        "Measure each declared drafter at each proposal length against no drafter, measure the\n"
        "winner's config in an engine of its own, and write it with a report.\n"
        "The same command resumes an interrupted run.\n"
        "--drafter adds to the declared drafters: all of them are measured.",
    )
    parser.add_argument(
        "--out",
        type=options.path,
        required=True,
        metavar="DIR",
        help=f"Where {RESULTS}, {REPORT} and {CONFIG} go.",
    )
    options.add_shared_flags(parser)
    options.add_sweep_flags(parser)
    return parser
